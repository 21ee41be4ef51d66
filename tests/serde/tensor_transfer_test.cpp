// What becomes of tensors on their way, in both modes that carry them.
#include <algorithm>

#include <tensorcall/message.h>

#include "tests/serde/samples.h"

namespace tensorcall::serde::test {
namespace {

using Tensors = std::vector<Tensor>;

class TensorTransfer : public testing::TestWithParam<Mode> {
 protected:
  static Frame frame_for(const Tensors& tensors) { return encoded({Value::from(tensors)}, {GetParam()}); }

  // Also checks that the elements are the same.
  static Tensors transfer(const Tensors& tensors) {
    const Value arrived = decoded(delivered(frame_for(tensors))).at(0);
    EXPECT_EQ(arrived, Value::from(tensors));
    return arrived.as<Tensors>();
  }

  const Tensor base_ = counting({2, 3, 4, 5});
};

INSTANTIATE_TEST_SUITE_P(Modes, TensorTransfer, testing::Values(Mode::pickle, Mode::tensor_zip),
                         [](const auto& test) { return std::string(to_string(test.param)); });

TEST_P(TensorTransfer, KeepsEveryDType) {
  Tensors tensors;
  for (std::size_t i = 0; i != detail::kDTypeCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    if (GetParam() == Mode::tensor_zip && to_string(dtype).starts_with('q')) continue;
    // Twice, since a zip names a dtype in full only the first time.
    tensors.insert(tensors.end(), {counting({3, 2}, dtype, i), counting({70}, dtype, i)});
  }
  transfer(tensors);
}

TEST_P(TensorTransfer, KeepsEmptyAndZeroDimensionalShapes) {
  transfer(
      {Tensor(), counting({}), counting({0}), counting({3, 0, 2}), counting({0, std::int64_t{1} << 40})});
}

TEST_P(TensorTransfer, TakesUpTo64Dimensions) {
  transfer({counting(std::vector<std::int64_t>(64, 1)), counting(std::vector<std::int64_t>(64, 1))});
  EXPECT_THAT([] { frame_for({counting(std::vector<std::int64_t>(65, 1))}); }, refuses("65 dimensions"));
}

TEST_P(TensorTransfer, DensePermutationsKeepTheirStridesWithoutACopy) {
  const Tensor large = counting({20, 3, 4, 5});
  const Tensor channels_last(large.buffer(), DType::float32, {20, 5, 3, 4}, {60, 1, 20, 5});
  EXPECT_EQ(transfer({channels_last})[0].strides(), channels_last.strides());
  const Frame frame = frame_for({channels_last});
  EXPECT_TRUE(std::any_of(frame.parts.begin(), frame.parts.end(),
                          [&](const Frame::Part& part) { return part.buffer.data() == large.data(); }));
}

TEST_P(TensorTransfer, OtherViewsArriveCompact) {
  const float* data = base_.data<float>();
  for (const Tensor& arrived :
       transfer({Tensor::view(data, {4, 5}, {30, 2}), Tensor::view(data + 119, {120}, {-1}),
                 Tensor::view(data, {7, 3}, {0, 1}), Tensor::view(data, {5, 5}, {1, 1})})) {
    EXPECT_TRUE(arrived.is_contiguous());
    EXPECT_EQ(arrived.buffer().size(), arrived.nbytes());
  }
}

TEST_P(TensorTransfer, OnlyVisibleElementsTravel) {
  const Tensor large = counting({1 << 16});
  EXPECT_LT(frame_for({Tensor(large.buffer(), DType::float32, {2}, {1 << 15})}).size(), 1024);
  EXPECT_LT(frame_for({Tensor(large.buffer(), DType::float32, {2})}).size(), 1024);
}

TEST_P(TensorTransfer, EqualViewsTravelOnceAndArriveTied) {
  const Tensor weight = counting({4096});
  const Tensors tensors = {weight, base_, Tensor::view(weight.data<float>(), {4096}), weight};
  EXPECT_LT(frame_for(tensors).size(), 2 * weight.nbytes());
  const Tensors arrived = transfer(tensors);
  EXPECT_EQ(arrived[0].data(), arrived[2].data());
  EXPECT_EQ(arrived[0].data(), arrived[3].data());
}

TEST_P(TensorTransfer, DifferentViewsOfOneAddressAreNotTied) {
  const Tensors arrived = transfer({Tensor::view(base_.data(), DType::float32, {2, 2}),
                                    Tensor::view(base_.data(), DType::int32, {2, 2}),
                                    Tensor::view(base_.data(), DType::float32, {4}),
                                    Tensor::view(base_.data(), DType::float32, {2, 2}, {1, 2})});
  for (std::size_t i = 1; i != arrived.size(); ++i) EXPECT_NE(arrived[0].data(), arrived[i].data());
}

TEST_P(TensorTransfer, TiesAreFoundAmongManyTensors) {
  constexpr std::size_t kCount = 500;
  Tensors tensors;
  for (std::size_t i = 0; i != kCount; ++i) tensors.push_back(counting({i % 7}, DType::uint8, i));
  for (std::size_t i = 0; i != kCount; ++i) tensors.push_back(Tensor(tensors[i]));
  const Tensors arrived = transfer(tensors);
  for (std::size_t i = 0; i != kCount; ++i) {
    EXPECT_EQ(arrived[i].data() == arrived[kCount + i].data(), tensors[i].numel() != 0) << i;
  }
}

TEST_P(TensorTransfer, TensorsAreAlignedAndLargeOnesLieInTheReceivedBuffers) {
  const Frame frame =
      delivered(frame_for({counting({3}, DType::uint8), base_, counting({10'001}, DType::int16)}));
  for (const Tensor& tensor : decoded(frame).at(0).as<Tensors>()) {
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(tensor.data()) % Buffer::kAlignment, 0);
    if (tensor.numel() != 10'001) continue;
    EXPECT_TRUE(std::any_of(frame.parts.begin(), frame.parts.end(), [&](const Frame::Part& part) {
      return part.buffer.storage() == tensor.buffer().storage();
    }));
  }
}

TEST_P(TensorTransfer, TheFrameKeepsOwnedMemoryAliveAndBorrowsNothingElse) {
  const Frame frame = frame_for({counting({1000}), counting({2})});
  for (const Frame::Part& part : frame.parts) EXPECT_FALSE(part.buffer.is_view());
  EXPECT_EQ(decoded(delivered(frame)).at(0), Value::list({counting({1000}), counting({2})}));
}

TEST_P(TensorTransfer, AStateDictKeepsItsOrderAndMetadata) {
  EXPECT_EQ(round_trip({state_dict()}, {GetParam()}), Arguments{state_dict()});
}

TEST(DeviceTensors, ArePickledAndNeverRead) {
  const auto* unreadable = reinterpret_cast<const std::byte*>(std::uintptr_t{4096});
  const Tensor dense = Tensor::view(Device::cuda(1), unreadable, DType::float32, {8});
  const Tensor with_gaps = Tensor::view(Device::cuda(1), unreadable, DType::float32, {3}, {2});
  const Value list = Value::list({dense, with_gaps});
  Preamble preamble;
  Frame frame;
  encode({&list, 1}, {.checksums = true}, preamble, frame);
  EXPECT_EQ(preamble.mode, Mode::pickle);
  ASSERT_EQ(frame.parts.size(), 2U);
  EXPECT_EQ(frame.parts[0].buffer.device(), Device::cuda(1));
  EXPECT_EQ(frame.parts[1].buffer.size(), with_gaps.nbytes());
  EXPECT_THAT([&] { encode({&list, 1}, {Mode::tensor_zip}, preamble, frame); }, refuses("CPU"));
}

TEST_P(TensorTransfer, DistinctTensorsAreLimited) {
  const Frame frame = delivered(frame_for({base_, base_, counting({1}), counting({2})}));
  EXPECT_NO_THROW(decoded(frame, {.max_tensors = 3}));
  EXPECT_THAT([&] { decoded(frame, {.max_tensors = 2}); }, refuses("max_tensors"));
}

TEST_P(TensorTransfer, MetadataIsLimitedButTensorBytesAreNotMetadata) {
  const Frame frame = delivered(frame_for({counting({1 << 16})}));
  EXPECT_NO_THROW(decoded(frame, {.max_metadata_bytes = 512}));
  EXPECT_THAT([&] { decoded(frame, {.max_metadata_bytes = 8}); }, refuses("max_metadata_bytes"));
}

TEST(PickledTensor, ALargeViewWithLongRunsIsSentFromWhereItLies) {
  const Tensor table = counting({1024, 512});
  const Arguments values = {Tensor::view(table.data<float>(), {1024, 300}, {512, 1}), counting({3})};
  const Frame frame = encoded(values, {.checksums = true});
  EXPECT_EQ(frame.buffer_count(), 2);
  EXPECT_EQ(frame.parts[1023].buffer.data(), table.buffer().data() + 1023 * 512 * sizeof(float));
  EXPECT_EQ(decoded(delivered(frame)), values);
}

TEST(PickledTensor, AloneIsWrittenAsItIsInCompany) {
  const Tensor tensor = counting({300, 2});
  const std::string alone = stream_of(encoded({tensor}));
  const std::string id = alone.substr(0, alone.size() - 2);
  EXPECT_EQ(alone, id + "\x85.");
  EXPECT_EQ(stream_of(encoded({tensor, Value()})), id + "N\x86.");
}

TEST(PickledTensor, CanBeGivenAwayAgain) {
  for (const Arguments& values : {Arguments{counting({4})}, {counting({4}), 1}}) {
    Value arrived = std::move(round_trip(values)[0]);
    EXPECT_TRUE(give(std::move(arrived).as<Tensor>()).buffer().storage()->offered());
  }
}

TEST(RawMessage, NeitherItsPayloadNorItsTensorsAreCopied) {
  const Message sent{Bytes(std::string(100'000, 'x')), {counting({4})}};
  const auto arrived = decoded(encoded({Value::from(sent)})).at(0).as<Message>();
  EXPECT_EQ(arrived.payload.data(), sent.payload.data());
  EXPECT_EQ(arrived.tensors.at(0).data(), sent.tensors[0].data());
  EXPECT_EQ(read_preamble(encoded({Value::from(Message{sent.payload})})).mode, Mode::payload_only);
}

}  // namespace
}  // namespace tensorcall::serde::test
