// What arrives: CUDA tensors of any layout and size, among other values, against the same on the CPU.

#include <random>

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using StateDict = std::map<std::string, Tensor>;
using Values = OnRoutes;
RUN_ON_EACH_PATH(Values);

Tensor noise(const Shape& shape, DType dtype, const Shape& strides = {}) {
  static std::minstd_rand random;
  const std::size_t size = Tensor::view(&random, dtype, shape, strides).buffer().size();
  std::vector<std::uint32_t> words(size / 4 + 1);
  for (std::uint32_t& word : words) word = random();
  return {Buffer::copy_of(std::as_bytes(std::span(words)).first(size)), dtype, shape, strides};
}

testing::AssertionResult survives(Pair& pair, const Tensor& host) {
  const Tensor back = pair.echo(pair.memory.upload(host));
  testing::AssertionResult result = back.device() == Device::cuda(0)
                                        ? matches(back, host)
                                        : testing::AssertionFailure() << "it came back on another device";
  return result << " for shape " << testing::PrintToString(host.shape()) << ", strides "
                << testing::PrintToString(host.strides()) << ", elements of " << element_size(host.dtype());
}

TEST_P(Values, ATensorArrivesOnTheGpuAsTheReceiversOwnCopy) {
  Pair pair(GetParam());
  const Tensor source = pair.memory.upload(pattern(kSome));
  EXPECT_EQ(pair.index_at_peer(source), 0);
  EXPECT_TRUE(matches(pair.seen(source), pattern(kSome)));
  EXPECT_TRUE(matches(pair.call<Tensor>("overwrite", source, 7), filled(kSome, 7)));
  EXPECT_TRUE(matches(source, pattern(kSome)));
}

TEST(Batches, RowsAreStackedAndSplitOnTheGpu) {
  Pair pair(Route::two_agents);
  const auto same = [](Tensor rows) {
    EXPECT_EQ(rows.device(), Device::cuda(0));
    EXPECT_EQ(rows.shape(), (Shape{3, kSome}));
    return rows;
  };
  pair.team.agent(1).serve("same", same,
                           {.batch = Batch{.max_size = 3, .max_wait = std::chrono::minutes(1)}});
  std::vector<Future<>> rows;
  for (int row = 0; row < 3; ++row)
    rows.push_back(pair.start("same", pair.memory.upload(pattern(kSome, row))));
  for (int row = 0; row < 3; ++row) EXPECT_TRUE(matches(rows[row].get().as<Tensor>(), pattern(kSome, row)));
}

TEST_P(Values, CudaAndCpuTensorsMixAtAnyDepth) {
  Pair pair(GetParam());
  using Inner = std::tuple<Tensor, std::string, Bytes, std::vector<Tensor>>;
  using Nested = std::map<int, Inner>;
  const Bytes bytes(std::string(50000, 'b'));
  const Nested nested{{7,
                       {pair.memory.upload(pattern(kSome, 1)),
                        "text",
                        bytes,
                        {pattern(kSome, 2), pair.memory.upload(pattern(3, 3)), pattern(3, 4)}}}};
  const auto [first, text, same_bytes, rest] = pair.call<Nested>("echo", nested).at(7);
  EXPECT_EQ(text, "text");
  EXPECT_TRUE(same_bytes == bytes);
  EXPECT_EQ(first.device(), Device::cuda(0));
  EXPECT_TRUE(matches(first, pattern(kSome, 1)));
  ASSERT_EQ(rest.size(), 3);
  for (const int i : {0, 1, 2}) {
    EXPECT_EQ(rest[i].device(), i == 1 ? Device::cuda(0) : Device::cpu());
    EXPECT_TRUE(matches(rest[i], pattern(i == 0 ? kSome : 3, 2 + i)));
  }
}

TEST_P(Values, AStateDictArrivesWithEachTensorAligned) {
  Pair pair(GetParam());
  StateDict host;
  StateDict state;
  for (int i = 0; i < 60; ++i) {
    const std::string name = "layer." + std::to_string(i);
    host[name] = pattern(i % 10 == 9 ? 100000 + i : i, i);
    state[name] = pair.memory.upload(host[name]);
  }
  const auto back = pair.call<StateDict>("echo", state);
  ASSERT_EQ(back.size(), host.size());
  for (const auto& [name, tensor] : back) {
    EXPECT_EQ(tensor.device(), Device::cuda(0)) << name;
    EXPECT_EQ(address_of(tensor) % Buffer::kAlignment, 0) << name;
    EXPECT_TRUE(matches(tensor, host[name])) << name;
  }
}

TEST_P(Values, EmptyTensorsAndScalarsKeepTheirShapeAndDevice) {
  Pair pair(GetParam());
  for (const Shape& shape : {Shape{0}, Shape{3, 0, 2}, Shape{}, Shape{1, 1}})
    EXPECT_TRUE(survives(pair, noise(shape, DType::bfloat16)));
}

TEST_P(Values, DensePermutationsKeepTheirStrides) {
  Pair pair(GetParam());
  for (const Tensor& host :
       {noise({30, 50}, DType::float32, {1, 30}), noise({2, 3, 4, 5}, DType::float16, {60, 1, 15, 3})}) {
    const Tensor back = pair.echo(pair.memory.upload(host));
    EXPECT_EQ(back.strides(), host.strides());
    EXPECT_TRUE(matches(back, host));
  }
}

TEST_P(Values, SlicedBroadcastAndReversedViewsArriveCompact) {
  Pair pair(GetParam());
  const std::vector<std::pair<Shape, Shape>> views{
      {{40, 30}, {100, 1}}, {{500}, {3}},        {{20, 10}, {2, 50}}, {{4, 5, 6}, {200, 20, 2}},
      {{30, 7}, {0, 1}},    {{7, 30}, {1, 0}},   {{50}, {0}},         {{10, 4}, {2, 1}},
      {{50}, {-1}},         {{9, 20}, {-20, 1}}, {{5, 6}, {-6, -1}},  {{600, 1000}, {1024, 1}}};
  for (const auto& [shape, strides] : views) EXPECT_TRUE(survives(pair, noise(shape, DType::int32, strides)));
  const Tensor back = pair.echo(pair.memory.upload(noise({40, 30}, DType::int32, {100, 1})));
  EXPECT_EQ(back.buffer().size(), back.nbytes());
}

TEST_P(Values, RandomViewsMatchTheCpu) {
  Pair pair(GetParam());
  std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
  const auto between = [&](Int low, Int high) { return std::uniform_int_distribution(low, high)(random); };
  constexpr std::array kTypes{DType::uint8, DType::float16, DType::int32, DType::float64, DType::complex128};
  for (int round = 0; round < 15; ++round) {
    Shape shape;
    Shape strides;
    for (Int rank = between(1, 4); rank > 0; --rank) {
      shape.push_back(between(1, 4));
      strides.push_back(between(0, 1) == 0 ? between(-2, 2) : between(-30, 30));
    }
    EXPECT_TRUE(survives(pair, noise(shape, kTypes.at(round % kTypes.size()), strides)));
  }
}

TEST_P(Values, AViewMayStartAtAnyByte) {
  Pair pair(GetParam());
  const Tensor host = noise({1000}, DType::uint8);
  const auto tail = [](const Tensor& all) { return Tensor(all.buffer().slice(3, 997), all.dtype(), {997}); };
  EXPECT_TRUE(matches(pair.echo(tail(pair.memory.upload(host))), tail(host)));
}

TEST_P(Values, TiedTensorsTravelOnceAndStayTied) {
  Pair pair(GetParam());
  const Tensor tied = pair.memory.upload(pattern(kSome));
  const auto back = pair.call<StateDict>("echo", StateDict{{"embedding", tied}, {"head", tied}});
  EXPECT_EQ(back.at("embedding").data(), back.at("head").data());
  EXPECT_TRUE(matches(back.at("head"), pattern(kSome)));
  EXPECT_EQ(pair.sent(path_of(GetParam())), GetParam() == Route::self ? 2 : 1);
}

TEST_P(Values, SizesAroundAChunkOrABlockArriveWhole) {
  Pair pair(GetParam());
  const Buffer bytes = noise({5 * kMiB + 1}, DType::uint8).buffer();
  for (const Int size : {kMiB - 1, kMiB, kMiB + 1, 2 * kMiB - 1, 2 * kMiB, 2 * kMiB + 1, 5 * kMiB + 1})
    EXPECT_TRUE(survives(pair, Tensor(bytes.slice(bytes.size() - size, size), DType::uint8, {size})));
}

TEST_P(Values, ChecksumsLetSoundTensorsThrough) {
  Pair pair(GetParam(), {{.checksums = true}}, {.checksums = true});
  const std::vector tensors{pair.memory.upload(pattern(2 * kChunk + 5)), pattern(kSome, 1)};
  const auto back = pair.call<std::vector<Tensor>>("echo", tensors);
  EXPECT_TRUE(matches(back.at(0), pattern(2 * kChunk + 5)));
  EXPECT_TRUE(matches(back.at(1), pattern(kSome, 1)));
}

TEST_P(Values, ManyThreadsGetTheirOwnTensorsBack) {
  Pair pair(GetParam());
  in_parallel(6, [&](int thread) {
    const OnStream scope(static_cast<Stream>(thread % 3));
    const Int size = thread == 0 ? 2 * kChunk + 1 : kSome * thread;
    const Tensor source = pair.memory.upload(filled(size, 0));
    for (int round = 0; round < 10; ++round) {
      const auto value = static_cast<float>(100 * thread + round);
      queue_fill(source, value);
      EXPECT_TRUE(matches(pair.echo(source), filled(size, value)));
    }
  });
}

TEST(Misuse, TheHostNeverReadsACudaTensor) {
  Pair pair(Route::self);
  const Tensor tensor = pair.memory.upload(pattern(kSome));
  EXPECT_FAILS(UsageError, "not in host memory", tensor.clone());
  EXPECT_FAILS(SerializationError, "not on the CPU",
               pair.agent().with_options({.mode = Mode::tensor_zip}).call(0, "echo", list_of(tensor)));
}

}  // namespace
}  // namespace tensorcall::test
