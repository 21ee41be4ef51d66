// A caller that makes calls in quick succession keeps a lease on its connection, and has its requests written
// together. Whatever comes after its last wait must still be seen to.

#include <deque>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using AfterALease = OnEachTransport;
RUN_ON_EACH_TRANSPORT(AfterALease);

// Whether a run earns a lease depends on the machine's load, so each test has several. tests/rpc has the
// rules.
constexpr int kRuns = 5;
constexpr Duration kRunTime = 10ms;

void keep_calling(Agent& agent) {
  const auto end = std::chrono::steady_clock::now() + kRunTime;
  while (std::chrono::steady_clock::now() < end) agent.call(1, "echo", 0);
}

TEST_P(AfterALease, TheCallerIsStillServing) {
  Cluster group(2, GetParam());
  for (int i = 0; i < kRuns; ++i) {
    keep_calling(group[0]);
    EXPECT_EQ(group[1].call<int>(0, "echo", i), i);
  }
}

TEST_P(AfterALease, CallsThatNobodyWaitsForAreWrittenAndCompleted) {
  constexpr int kCalls = 40;
  std::atomic<int> sum = 0;
  // Heartbeats would move the frames too.
  Cluster group(2, GetParam(), [](Options& options) { options.heartbeat_timeout = kNoTimeout; });
  for (int i = 1; i <= kRuns; ++i) {
    keep_calling(group[0]);
    for (int call = 0; call < kCalls; ++call)
      group[0].call_async<int>(1, "echo", 1).then([&](int one) { sum += one; });
    ASSERT_TRUE(eventually([&] { return sum == i * kCalls; }));
  }
}

TEST_P(AfterALease, TheCallsOfAHandlerThatThenBlocksAreWritten) {
  constexpr int kHandlers = 8;
  constexpr int kCalls = 20;
  Gate gate;
  std::atomic<int> arrived = 0;
  Cluster group(2, GetParam(), [](Options& options) { options.heartbeat_timeout = kNoTimeout; });
  group[0].serve("count", [&] { ++arrived; });
  group[1].serve("call_back", [&] {
    for (int call = 0; call < kCalls; ++call) group[1].call_async(0, "count");
    gate.pass();
  });
  keep_calling(group[0]);
  for (int i = 0; i < kHandlers; ++i) group[0].call_async(1, "call_back");
  EXPECT_TRUE(eventually([&] { return arrived == kHandlers * kCalls; }));
  gate.open();
}

TEST_P(AfterALease, EachOfManyCallsInFlightGetsItsOwnReply) {
  constexpr std::size_t kInFlight = 64;
  constexpr int kCalls = 10'000;
  Cluster group(2, GetParam());
  keep_calling(group[0]);
  std::deque<Future<int>> futures;
  for (int started = 0, ended = 0; ended < kCalls; futures.pop_front()) {
    while (started < kCalls && futures.size() < kInFlight)
      futures.push_back(group[0].call_async<int>(1, "echo", started++));
    ASSERT_EQ(futures.front().get(), ended++);
  }
}

}  // namespace
}  // namespace tensorcall::test
