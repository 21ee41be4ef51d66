// Statistics, traces and observers, while calls run. tests/python has their details, and the commands.

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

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

std::string scrape(int port) {
  const int client = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  constexpr std::string_view kRequest = "GET /metrics HTTP/1.1\r\n\r\n";
  std::ignore = ::connect(client, reinterpret_cast<const sockaddr*>(&address), sizeof address);
  ::send(client, kRequest.data(), kRequest.size(), MSG_NOSIGNAL);
  std::string response;
  std::array<char, 4096> bytes{};
  for (ssize_t count = 0; (count = ::recv(client, bytes.data(), bytes.size(), 0)) > 0;)
    response.append(bytes.data(), count);
  ::close(client);
  return response;
}

TEST(Stats, MetricsAreScrapedWhileAgentsJoinCallAndLeave) {
  const Port port;
  std::atomic<bool> is_over = false;
  in_parallel(2, [&](int index) {
    while (index == 1 && !is_over) {
      scrape(port.number());
      std::this_thread::sleep_for(1ms);
    }
    if (index == 1) return;
    const std::shared_ptr<void> at_end(nullptr, [&](void* /*nothing*/) { is_over = true; });
    Cluster cluster(2, "shm", [&](Options& options) { options.metrics_port = port.number(); });
    cluster[1].serve("not UTF-8: \xff", [] {});
    for (int i = 0; i != 500; ++i) cluster[0].call<void>(1, "not UTF-8: \xff");
    EXPECT_THAT(scrape(port.number()), testing::HasSubstr(R"(rank="1",function="not UTF-8: \\xff"} 500)"));
  });
  EXPECT_EQ(scrape(port.number()), "");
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
