#include <array>
#include <set>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <tensorcall/error.h>
#include <tensorcall/tensor.h>

namespace tensorcall {
namespace {

using testing::ElementsAre;

std::vector<int> elements_of(const Tensor& tensor) {
  const Tensor copy = tensor.clone();
  return {copy.data<int>(), copy.data<int>() + copy.numel()};
}

constexpr std::array<int, 12> kNumbers = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};

TEST(DType, EachHasItsOwnNameAndTheSizeThatTheNameSays) {
  std::set<std::string_view> names;
  for (std::size_t i = 0; i != detail::kDTypeCount; ++i) {
    const std::string_view name = to_string(static_cast<DType>(i));
    const std::size_t bits = name.ends_with("128")  ? 128
                             : name.ends_with("64") ? 64
                             : name.ends_with("32") ? 32
                             : name.ends_with("16") ? 16
                                                    : 8;
    EXPECT_EQ(8 * element_size(static_cast<DType>(i)), bits) << name;
    EXPECT_TRUE(!name.empty() && names.insert(name).second) << name;
  }
}

TEST(DType, FollowsFromTheCppType) {
  EXPECT_EQ(dtype_of<bool>, DType::boolean);
  EXPECT_EQ(dtype_of<std::byte>, DType::uint8);
  EXPECT_EQ(dtype_of<std::int16_t>, DType::int16);
  EXPECT_EQ(dtype_of<long long>, DType::int64);
  EXPECT_EQ(dtype_of<std::uint32_t>, DType::uint32);
  EXPECT_EQ(dtype_of<std::complex<float>>, DType::complex64);
}

TEST(Tensor, AViewDescribesTheCallersMemory) {
  const Tensor tensor = Tensor::view(kNumbers.data(), {3, 4});
  EXPECT_EQ(tensor.data<int>(), kNumbers.data());
  EXPECT_EQ(tensor.shape(), (Shape{3, 4}));
  EXPECT_EQ(tensor.strides(), (Shape{4, 1}));
  EXPECT_EQ(tensor.numel(), 12);
  EXPECT_EQ(tensor.nbytes(), sizeof kNumbers);
  EXPECT_TRUE(tensor.is_contiguous());
  EXPECT_TRUE(tensor.buffer().is_view());
}

TEST(Tensor, NoExtentsMeanOneElement) {
  EXPECT_THAT(elements_of(Tensor::view(&kNumbers[5], {})), ElementsAre(5));
}

TEST(Tensor, ADefaultOrMovedFromOneIsEmpty) {
  Tensor moved = Tensor::empty({2}, DType::int8);
  const Tensor taken = std::move(moved);
  EXPECT_EQ(moved.shape(), Shape{0});  // NOLINT(bugprone-use-after-move)
  EXPECT_EQ(Tensor().clone().numel(), 0);
}

TEST(Tensor, TakesOverAVectorOfTheRightLength) {
  std::vector<int> numbers = {1, 2, 3, 4};
  const int* data = numbers.data();
  const Tensor tensor = Tensor::from(std::move(numbers), {2, 2});
  EXPECT_EQ(tensor.data<int>(), data);
  EXPECT_THAT(elements_of(tensor), ElementsAre(1, 2, 3, 4));
  EXPECT_THROW(Tensor::from(std::vector<int>(5), {2, 2}), UsageError);
}

TEST(Tensor, TypedAccessChecksTheDType) {
  EXPECT_THAT([] { Tensor::empty({1}, DType::bfloat16).data<const float>(); },
              testing::ThrowsMessage<TypeError>("expected a tensor of float32, found one of bfloat16"));
}

TEST(Tensor, CloneGathersAnyStrides) {
  const int* data = kNumbers.data();
  EXPECT_THAT(elements_of(Tensor::view(data, {2, 3}, {1, 2})), ElementsAre(0, 2, 4, 1, 3, 5));
  EXPECT_THAT(elements_of(Tensor::view(data + 1, {2, 2}, {4, 1})), ElementsAre(1, 2, 5, 6));
  EXPECT_THAT(elements_of(Tensor::view(data, {2, 2}, {0, 3})), ElementsAre(0, 3, 0, 3));
  EXPECT_THAT(elements_of(Tensor::view(data + 8, {3, 2}, {-4, 1})), ElementsAre(8, 9, 4, 5, 0, 1));
  EXPECT_THAT(elements_of(Tensor::view(data, {2, 1, 2, 2}, {1, 99, 6, 2})),
              ElementsAre(0, 2, 6, 8, 1, 3, 7, 9));
}

TEST(Tensor, ItsBufferSpansExactlyWhatItTouches) {
  const Tensor reversed = Tensor::view(&kNumbers[9], {3}, {-2});
  EXPECT_EQ(reversed.data<int>(), &kNumbers[9]);
  EXPECT_EQ(static_cast<const void*>(reversed.buffer().data()), &kNumbers[5]);
  EXPECT_EQ(reversed.buffer().size(), 5 * sizeof(int));
  EXPECT_EQ(Tensor(Buffer::allocate(100), DType::int16, {3}).buffer().size(), 6);
}

TEST(Tensor, TheStrideOfASingleStepDoesNotAffectContiguity) {
  EXPECT_TRUE(Tensor::view(kNumbers.data(), {1, 4}, {-7, 1}).is_contiguous());
  EXPECT_FALSE(Tensor::view(kNumbers.data(), {2, 4}, {1, 2}).is_contiguous());
}

TEST(Tensor, RefusesImpossibleDescriptions) {
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  const Buffer buffer = Buffer::allocate(16);
  EXPECT_THROW(Tensor(buffer, DType::int32, {5}), UsageError);
  EXPECT_THROW(Tensor(buffer, DType::int32, {3}, {2}), UsageError);
  EXPECT_THROW(Tensor(buffer, DType::int32, {-1}), UsageError);
  EXPECT_THROW(Tensor(buffer, DType::int32, {2, 2}, {1}), UsageError);
  EXPECT_THROW(Tensor(buffer, DType::int32, {kHuge, 4}), UsageError);
  EXPECT_THROW(Tensor(buffer, DType::int32, {5}, {kHuge}), UsageError);
  EXPECT_THROW(Tensor(buffer, DType{200}, {1}), UsageError);
  EXPECT_THROW(Tensor::view(nullptr, DType::int32, {1}), UsageError);
  EXPECT_THROW(detail::byte_size(Shape{kHuge}, DType::int32), UsageError);
}

TEST(Give, OffersMemoryThatNothingElseHolds) {
  EXPECT_TRUE(give(Tensor::empty({4}, DType::uint8)).buffer().storage()->offered());
}

TEST(Give, OffersNothingThatIsSharedOrBorrowed) {
  const Tensor kept = Tensor::empty({4}, DType::uint8);
  EXPECT_FALSE(give(Tensor(kept)).buffer().storage()->offered());
  EXPECT_FALSE(give(Tensor(kept.buffer(), DType::int32, {})).buffer().storage()->offered());
  EXPECT_EQ(give(Tensor::view(kNumbers.data(), {12})).data(), kNumbers.data());
  EXPECT_EQ(give(Tensor()).numel(), 0);
  const auto mine = std::make_shared<std::int32_t>();
  EXPECT_FALSE(
      give(Tensor(Buffer::adopt(mine.get(), 4, mine), DType::int32, {})).buffer().storage()->offered());
}

}  // namespace
}  // namespace tensorcall
