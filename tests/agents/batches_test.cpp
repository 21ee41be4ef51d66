#include <map>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

// It is never reached, so only a full batch runs.
constexpr Duration kUntilFull = 1h;

using Batches = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Batches);

TEST_P(Batches, EachCallerGetsItsRowAndOtherFormsGoApart) {
  using Tensors = std::map<std::string, Tensor>;
  Cluster group(3, GetParam());
  group[2].serve(
      "act",
      [](const Tensors& observation, int level) {
        return std::tuple(observation, observation.at("x").shape()[0], level, std::vector{0, 1, 2, 3});
      },
      {.batch = Batch{4, kUntilFull}});
  std::vector<Future<std::tuple<Tensors, int, int, int>>> results(12);
  const auto size_of = [](int i) { return i % 3 == 0 ? 50'000 : 5; };
  for (int i = 0; i < 12; ++i) {
    results[i] = group[i % 2].call_async<std::tuple<Tensors, int, int, int>>(
        2, "act", Tensors{{"x", pattern(size_of(i), i)}}, i % 3 / 2);
  }
  std::array<int, 4> rows{};
  for (int i = 0; i < 12; ++i) {
    const auto [observation, batch_size, level, row] = results[i].get();
    EXPECT_TRUE(has_pattern(observation.at("x"), size_of(i), i));
    EXPECT_EQ(batch_size, 4);
    EXPECT_EQ(level, i % 3 / 2);
    ++rows.at(row);
  }
  EXPECT_EQ(rows, (std::array{3, 3, 3, 3}));
}

TEST_P(Batches, ACallThatIsCancelledOrMalformedFailsAlone) {
  Cluster group(2, GetParam(), [](Options& options) { options.max_running_handlers = 1; });
  group[1].serve("count", [](const Tensor& rows) { return rows.shape()[0]; },
                 {.batch = Batch{3, kUntilFull}});
  group[1].serve("soon", [](const Tensor& rows) { return rows; }, {.batch = Batch{8, kBrief}});
  auto first = group[0].call_async<int>(1, "count", pattern(2));
  auto cancelled = group[0].call_async<int>(1, "count", pattern(2));
  EXPECT_NOT_RUN(WrongArgumentsError, "needs a tensor", group[0].call(1, "count", "text"));
  ASSERT_TRUE(cancelled.cancel());
  group[0].call(1, "echo", 0);
  EXPECT_EQ(group[0].call<int>(1, "count", pattern(2)), 2);
  EXPECT_EQ(first.get(), 2);

  auto sound = group[0].call_async<Tensor>(1, "soon", pattern(2, 5));
  EXPECT_NOT_RUN(WrongArgumentsError, "takes 1 argument", group[0].call(1, "soon", pattern(2), 1));
  EXPECT_TRUE(has_pattern(sound.get(), 2, 5));
}

TEST_P(Batches, AResultWithoutARowForEachFailsThemAll) {
  Cluster group(2, GetParam());
  const ServeOptions pairs{.batch = Batch{2, kUntilFull}};
  group[1].serve(
      "short", [](const Tensor&) { return pattern(3); }, pairs);
  group[1].serve(
      "throws", [](const Tensor&) { throw std::out_of_range("too far"); }, pairs);
  for (Future<>& each : group[0].call_all({1, 1}, "short", pattern(2)))
    EXPECT_MAY_HAVE_RUN(SerializationError, "a tensor of 3 rows", each.get());
  for (Future<>& each : group[0].call_all({1, 1}, "throws", pattern(2)))
    EXPECT_MAY_HAVE_RUN(RemoteError, "too far", each.get());
  EXPECT_FAILS(UsageError, "max_size is 0", group[1].serve("none", [] {}, {.batch = Batch{0}}));
}

TEST_P(Batches, RowsOfAViewWithNegativeStridesAndOfALaterAnswerAreRight) {
  Cluster group(2, GetParam());
  group[1].serve("mirror",
                 [](Responder<Tensor> responder, const Tensor& rows) {
                   responder.reply(Tensor::view(rows.data<float>() + 3, {2, 3}, {-3, 1}));
                 },
                 {.batch = Batch{2, kUntilFull}});
  auto first = group[0].call_async<Tensor>(1, "mirror", pattern(3, 1));
  EXPECT_TRUE(has_pattern(group[0].call<Tensor>(1, "mirror", pattern(3, 2)), 3, 1));
  EXPECT_TRUE(has_pattern(first.get(), 3, 2));
}

TEST_P(Batches, ASerialBatchOverlapsNeitherAnotherNorItsTurnsOtherFunctions) {
  int inside = 0;
  std::atomic<int> sent_rows = 0;
  Cluster group(2, GetParam());
  const auto work = [&] {
    EXPECT_EQ(++inside, 1);
    std::this_thread::yield();
    --inside;
  };
  group[1].serve("act",
                 [&](const Tensor& rows) {
                   work();
                   sent_rows += static_cast<int>(rows.shape()[0]);
                   return rows;
                 },
                 {.turn = "model", .batch = Batch{3, 100us}});
  group[1].serve("update", [&] { work(); }, {.turn = "model"});
  in_parallel(6, [&](int thread) {
    for (int i = 0; i < 50; ++i) {
      if (thread == 0) group[0].call(1, "update");
      if (thread == 1) group[0].send(1, "act", pattern(1));
      if (thread <= 1) continue;
      EXPECT_TRUE(
          has_pattern(group[0].call<Tensor>(1, "act", pattern(thread % 2 + 1, i)), thread % 2 + 1, i));
    }
  });
  group.shutdown();
  EXPECT_EQ(sent_rows, 250);
}

}  // namespace
}  // namespace tensorcall::test
