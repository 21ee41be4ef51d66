// Statistics, traces and observers, while calls run. tests/python has their details, and the commands.

#include <filesystem>
#include <fstream>
#include <sstream>

#include <tensorcall/detail/inspection.h>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

TEST(Stats, NoCallIsMissedWhileThreadsCallAndAnObserverLooks) {
  constexpr int kCallers = 3;
  constexpr int kCalls = 3000;
  // At the default ports, it could find the group of a test that runs beside this one.
  const Port port;
  Cluster cluster(2, "shm", [&](Options& options) { options.observer_port = port.number(); });
  std::atomic<int> finished = 0;
  in_parallel(kCallers + 1, [&](int index) {
    if (index != 0) {
      for (int i = 0; i != kCalls; ++i) cluster[0].call<Value>(1, "echo", i);
      ++finished;
      return;
    }
    detail::Observer observer(cluster[0].options());
    do {
      const Value members = observer.look(kWaitLimit);
      ASSERT_EQ(members.items().size(), 2);
      EXPECT_EQ(members.items()[1].find("state")->text(), "answers");
      EXPECT_LE(cluster[0].stats(1).made.in_flight, kCallers);
    } while (finished != kCallers);
  });
  const CallStats made = cluster[0].stats().functions["echo"].made;
  const CallStats served = cluster[1].stats(0).functions["echo"].served;
  EXPECT_EQ(made.calls, kCallers * kCalls);
  EXPECT_EQ(served.calls, made.calls);
  EXPECT_EQ(served.received.payload_bytes, made.sent.payload_bytes);
  EXPECT_EQ(made.errors + made.in_flight, 0);
  EXPECT_GT(made.latency.p50, 0ns);
  EXPECT_LE(made.latency.p50, made.latency.p99);
}

TEST(Stats, ACallThatTimesOutOrIsCancelledIsOneError) {
  Gate gate;
  Cluster cluster(2, "tcp");
  cluster[1].serve("block", [&] { gate.pass(); });
  EXPECT_THROW(cluster[0].with_options({.timeout = kBrief}).call<void>(1, "block"), TimeoutError);
  cluster[0].call_async<void>(1, "block").cancel();
  gate.open();
  const CallStats made = cluster[0].stats(1).made;
  EXPECT_EQ(made.calls, 2);
  EXPECT_EQ(made.errors, 2);
  EXPECT_EQ(made.in_flight, 0);
}

TEST(Stats, ATraceHasTheProgramsSpansAndIsWholeAfterShutdown) {
  const Port unique;
  const std::filesystem::path folder = testing::TempDir() + "trace" + std::to_string(unique.number());
  {
    Cluster cluster(2, "shm", [&](Options& options) { options.trace = folder; });
    in_parallel(3, [&](int /*index*/) {
      const TraceSpan span(cluster[0], "load \"data\"", TraceSpan::Activity::waiting);
      for (int i = 0; i != 100; ++i) cluster[0].call<Value>(1, "echo", i);
    });
  }
  std::ostringstream both;
  for (const auto& file : std::filesystem::directory_iterator(folder))
    both << std::ifstream(file.path()).rdbuf();
  std::filesystem::remove_all(folder);
  EXPECT_THAT(both.str(), testing::HasSubstr(R"("cat":"waiting","name":"load \"data\"")"));
  EXPECT_THAT(both.str(), testing::HasSubstr(R"("cat":"handler","name":"echo")"));
  EXPECT_THAT(both.str(), testing::EndsWith("]\n"));
}

}  // namespace
}  // namespace tensorcall::test
