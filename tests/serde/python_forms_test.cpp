// What values carry for Python: tensor traits, tagged tuples and aliases.
#include "core/values/tags.h"
#include "tests/serde/support.h"

namespace tensorcall::serde::test {
namespace {

using detail::Tag;
using detail::ValueAccess;

Value marked(const Tensor& tensor, std::uint8_t traits) {
  return ValueAccess::make(Value::Kind::tensor,
                           detail::make_ref<const detail::TensorBody>(Buffer(tensor.buffer()), tensor.dtype(),
                                                                      tensor.shape(), Shape(), traits));
}

std::uint8_t traits_of(const Value& tensor) { return ValueAccess::tensor(tensor).traits; }

TEST(Traits, SurviveEveryModeThatIsChosen) {
  for (unsigned traits = 0; traits <= detail::kAllTraits; ++traits) {
    const Value tensor = marked(counting({2}, DType::complex64), traits);
    EXPECT_EQ(traits_of(round_trip({tensor})[0]), traits);
    EXPECT_EQ(traits_of(round_trip({Value::list({tensor})})[0].items()[0]), traits);
  }
}

TEST(Traits, MayDifferAmongTiedTensors) {
  const Tensor memory = counting({4});
  const Value list = Value::list({marked(memory, detail::kTorch | detail::kParameter), memory});
  const Value back = round_trip({list})[0];
  EXPECT_EQ(traits_of(back.items()[0]), detail::kTorch | detail::kParameter);
  EXPECT_EQ(traits_of(back.items()[1]), 0);
  EXPECT_EQ(back.items()[0].as<Tensor>().data(), back.items()[1].as<Tensor>().data());
  EXPECT_THAT([&] { encoded({list}, {Mode::tensor_zip}); }, refuses("would lose"));
}

TEST(Traits, AConjugateViewIsResolvedInACopy) {
  const Tensor memory = Tensor::from(std::vector<std::complex<double>>{{1, 2}, {3, -4}}, {2});
  const auto resolved = marked(memory, detail::kConjugate).as<Tensor>();
  EXPECT_EQ(resolved.data<std::complex<double>>()[1], std::complex<double>(3, 4));
  EXPECT_EQ(memory.data<std::complex<double>>()[1], std::complex<double>(3, -4));
  EXPECT_EQ(traits_of(resolved), 0);
}

TEST(Tags, TravelWithTheirTuples) {
  for (const std::string_view name : core::kTagNames) {
    const Value tuple = ValueAccess::tagged(core::find_tag(name), {1, "two", Value::list({}), 4});
    const Value back = round_trip({tuple})[0];
    EXPECT_EQ(back, tuple);
    EXPECT_EQ(core::name_of(ValueAccess::tag(back)), name);
  }
}

TEST(Tags, CountTowardsTheDepth) {
  Value value;
  for (int i = 0; i != 201; ++i) value = ValueAccess::tagged(Tag::counter, {value});
  EXPECT_THAT([&] { round_trip({value}); }, refuses("max_depth"));
}

TEST(Aliases, AreWrittenOnceAndOnlyIfMarked) {
  const Value shared = Value::list({1, 2});
  const auto arrives_as_one = [&] {
    const Arguments back = round_trip({shared, shared});
    return ValueAccess::container(back[0]).aliased && back[0].items().data() == back[1].items().data();
  };
  EXPECT_FALSE(arrives_as_one());
  ValueAccess::container(shared).aliased = true;
  EXPECT_TRUE(arrives_as_one());
}

}  // namespace
}  // namespace tensorcall::serde::test
