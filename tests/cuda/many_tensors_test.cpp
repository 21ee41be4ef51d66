// Messages with so many tensors that the library's kernel copies them.

#include "tests/cuda/team.h"

namespace tensorcall::test {
namespace {

using ManyTensors = OnRoutes;
RUN_ON_EACH_PATH(ManyTensors);

// More than two launches take.
constexpr int kCount = 400;

Tensor bytes_in(const Tensor& whole, Int first, Int size) {
  return {whole.buffer().slice(first, size), DType::uint8, {size}};
}

// Tensors of every alignment and of up to `longest` bytes, with the odd empty or much longer one.
void expect_echoed(Pair& pair, Int longest) {
  constexpr Int kLong = 9 * kMiB + 3;
  const Tensor host = pattern((kLong + 2 * kCount * longest) / Int{sizeof(float)});
  const Tensor on_gpu = pair.memory.upload(host);
  std::vector<Tensor> expected;
  std::vector<Tensor> sent;
  for (Int i = 0, first = 0; i != kCount; ++i) {
    const Int size = i == 7 ? kLong : i % 50 == 3 ? 0 : i % 4 == 0 ? longest / 16 * 16 : i * 7919 % longest;
    if (i % 2 == 0) first = (first + 15) / 16 * 16;
    expected.push_back(bytes_in(host, first, size));
    sent.push_back(bytes_in(on_gpu, first, size));
    first += size + 1;
  }
  const auto back = pair.call<std::vector<Tensor>>("echo", sent);
  for (std::size_t i = 0; i != expected.size(); ++i) EXPECT_TRUE(matches(back.at(i), expected[i])) << i;
}

TEST_P(ManyTensors, OfAnySizeAndAlignmentArriveWhole) {
  Pair pair(GetParam());
  expect_echoed(pair, 5000);
}

TEST_P(ManyTensors, PassThroughTheWindow) {
  Pair pair(GetParam());
  expect_echoed(pair, is_stand_in() ? 60'000 : 1'300'000);
}

TEST(Copies, OfManyTensorsTakeFewCallsAndBlocks) {
  REQUIRE_STAND_IN();
  // Together they fit the window.
  constexpr Int kEach = 32'000;
  Pair pair(Route::ipc);
  const Tensor whole = pair.memory.upload(pattern(kCount * kEach / Int{sizeof(float)}));
  std::vector<Tensor> sent(kCount);
  for (Int i = 0; i != kCount; ++i) sent[i] = bytes_in(whole, i * kEach, kEach);
  const Int calls = pair.total_count("copy_calls");
  const Int exports = pair.total_count("exports");
  pair.call("drop", sent);
  EXPECT_LE(pair.total_count("copy_calls") - calls, kCount / 10);
  EXPECT_LE(pair.total_count("exports") - exports, 2);
}

TEST(Copies, AreMadeOneByOneIfTheDriverHasNoCompiler) {
  REQUIRE_STAND_IN();
  Pair pair(Route::ipc, {.variables = {{"STAND_IN_CUDA_LACKS", "compiler"}}});
  expect_echoed(pair, 5000);
  EXPECT_GT(pair.peer_count("copy_calls"), kCount / 2);
}

}  // namespace
}  // namespace tensorcall::test
