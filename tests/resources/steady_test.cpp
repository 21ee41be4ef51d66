// What an agent uses stays level under any load, and falls when the load ends. Rank 1 loads rank 2.

#include <filesystem>
#include <fstream>
#include <iostream>
#include <thread>

#include "tests/resources/support.h"

namespace tensorcall::test {
namespace {

using Steady = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Steady);

constexpr int kSource = 1;
constexpr int kTarget = 2;
constexpr Int kWindow = 2 * kMiB;

Variables narrow() { return {{"WINDOW", std::to_string(kWindow)}, {"HANDLERS", "16"}}; }

bool is_asleep(const Process& process) {
  const std::filesystem::directory_iterator threads("/proc/" + std::to_string(process.id()) + "/task");
  return std::none_of(begin(threads), end(threads), [](const auto& thread) {
    std::string status;
    std::getline(std::ifstream(thread.path() / "stat"), status);
    return status.find(") R ") != std::string::npos;
  });
}

struct Pair : Job {
  explicit Pair(const std::string& transport, const Variables& variables = {})
      : Job(3, transport, {}, variables, kRank) {
    agent.call(kSource, "relay", kTarget, "echo");
    agent.call(kTarget, "echo", 0);
  }

  Usage usage(int rank) { return Usage::of(process(rank)); }
  Int served() { return agent.call<Int>(kTarget, "served"); }

  // The loads are of 128 MiB at least.
  void expect_low_peak(int rank, const Usage& before) {
    EXPECT_TRUE(kSanitized || usage(rank).peak_memory - before.peak_memory < 20 * kWindow)
        << "rank " << rank << " grew by " << usage(rank).peak_memory - before.peak_memory;
  }
};

TEST_P(Steady, AFloodOfCallsToASlowPeerFillsNeitherSide) {
  Pair pair(GetParam(), narrow());
  const Usage source = pair.usage(kSource);
  const Usage target = pair.usage(kTarget);
  const int refusals = pair.agent.call<int>(kSource, "flood with calls", kTarget, 2048, 60'000);
  // A sanitizer may make the source as slow as its peer.
  EXPECT_TRUE(kSanitized || refusals > 0);
  pair.agent.call(kSource, "flood with calls", kTarget, 256, 500'000);
  EXPECT_EQ(pair.served(), 2048 + 256);
  pair.expect_low_peak(kSource, source);
  pair.expect_low_peak(kTarget, target);
}

TEST_P(Steady, AFloodOfSendsToASlowPeerFillsNeitherSideAndLosesNone) {
  Pair pair(GetParam(), narrow());
  const Usage source = pair.usage(kSource);
  const Usage target = pair.usage(kTarget);
  pair.agent.call(kSource, "flood with sends", kTarget, 2048, 60'000);
  pair.agent.call(kSource, "flood with sends", kTarget, 256, 500'000);
  EXPECT_TRUE(eventually([&] { return pair.served() == 2048 + 256; }));
  pair.expect_low_peak(kSource, source);
  pair.expect_low_peak(kTarget, target);
}

// A connection copies a reply of the first size at once, and holds on to one of the second.
TEST_P(Steady, RepliesToACallerThatDoesNotReadAreNotMadeUntilItDoes) {
  constexpr int kCount = 500;
  for (const Int size : {60'000, 300'000}) {
    Pair pair(GetParam(), narrow());
    const Usage before = pair.usage(kTarget);
    pair.process(kTarget).stop();
    pair.agent.call(kSource, "start fetching", kTarget, kCount, size);
    // A transport's own thread may still be writing the requests.
    EXPECT_TRUE(eventually([&] { return is_asleep(pair.process(kSource)); }));
    pair.process(kSource).stop();
    pair.process(kTarget).resume();
    Int made = 0;
    EXPECT_TRUE(eventually([&] {
      std::this_thread::sleep_for(kBrief);
      const Int earlier = std::exchange(made, pair.served());
      return made == earlier && made * size >= kWindow;
    }));
    // Handlers that have started by the time the window is full still reply.
    EXPECT_LE(made, kWindow / size + 1 + 16);
    // The same caller's other functions go on, and so do this function's other callers.
    EXPECT_TRUE(eventually([&] { return pair.agent.call<bool>(kTarget, "was greeted"); }));
    EXPECT_EQ(pair.agent.call<Tensor>(kTarget, "make", size).numel(), size);

    pair.process(kSource).resume();
    EXPECT_EQ(pair.agent.call<Int>(kSource, "finish fetching"), kCount * size);
    pair.expect_low_peak(kTarget, before);
  }
}

// Each worker caches freed blocks, and fills its caches only as chance gives it work. So memory rises for a
// long while, but by a bounded amount, whereas a leak goes on in proportion to the calls. The count is
// therefore doubled until its second half has added less than half a byte a call, or ten bytes on the slower
// transports. The last doubling allows more than all caches hold. SOAK_CALLS sets the first count.
// A sanitizer's heap cannot be measured in this way, so there a few calls run only for its own checks.
TEST_P(Steady, MillionsOfCallsLeaveNothingBehind) {
  constexpr int kDoublings = 5;
  constexpr Int kStep = kSanitized ? 10'000 : 100'000;
  const bool is_fast = GetParam() == "shm" && !kSanitized;
  const double most_per_call = is_fast ? 0.5 : 10;
  const char* asked = std::getenv("SOAK_CALLS");
  Int made = asked != nullptr ? std::stoll(asked) / 2 : is_fast ? 2'000'000 : kStep;
  Pair pair(GetParam(), {{"HANDLERS", "8"}});
  const auto call_and_measure = [&](Int count) {
    for (Int left = count; left > 0; left -= kStep) pair.agent.call(kSource, "mix", kTarget, kStep);
    return std::pair(pair.agent.call<Int>(kSource, "memory in use"),
                     pair.agent.call<Int>(kTarget, "memory in use"));
  };
  auto memory = call_and_measure(made);
  const Usage source = pair.usage(kSource);
  const Usage target = pair.usage(kTarget);
  bool is_level = false;
  for (int i = 0; i < kDoublings && !is_level; ++i, made *= 2) {
    const auto before = std::exchange(memory, call_and_measure(made));
    const Int caller = memory.first - before.first;
    const Int callee = memory.second - before.second;
    std::cout << "in " << made << " more calls, the caller has grown by " << caller
              << " bytes and the callee by " << callee << '\n';
    is_level = static_cast<double>(std::max(caller, callee)) < most_per_call * static_cast<double>(made);
  }
  EXPECT_TRUE(is_level);
  // What is resident also depends on how many of malloc's arenas have been used.
  const Usage slack{.memory = 64 * kMiB, .threads = 16, .descriptors = 4};
  EXPECT_TRUE(is_within(slack, source, pair.usage(kSource)));
  EXPECT_TRUE(is_within(slack, target, pair.usage(kTarget)));
}

// Runs `cycle` to warm up and then many more times, after which the rank must be about as it was. It is the
// heap in use that tells a leak, and not the pages that it has touched. That includes the threads' caches, so
// the count is doubled here too.
void expect_level(const Process& process, const Caller& caller, int rank,
                  const std::function<void(int)>& cycle, Int bytes_per_cycle = 0) {
  // Threads and descriptors, which alone are compared under a sanitizer, level off sooner.
  constexpr int kFewestCycles = kSanitized ? 50 : 200;
  constexpr int kWarmUp = 2 * kFewestCycles;
  constexpr int kMostCycles = 3200;
  const auto usage = [&] {
    Usage now = Usage::of(process);
    now.memory = caller.call<Int>(rank, "heap in use");
    return now;
  };
  // Its own connection counts from the start.
  usage();
  int done = 0;
  while (done < kWarmUp) cycle(done++);
  testing::AssertionResult level = testing::AssertionFailure();
  for (int cycles = kFewestCycles; cycles <= kMostCycles && !level; cycles *= 2) {
    const Usage before = usage();
    for (int i = 0; i < cycles; ++i) cycle(done++);
    const Usage slack{.memory = cycles * (500 + bytes_per_cycle), .threads = 4, .descriptors = 4};
    // Closed connections are swept once a second.
    for (int look = 0; look < 20 && !level; ++look) {
      std::this_thread::sleep_for(200ms);
      level = is_within(slack, before, usage());
    }
  }
  EXPECT_TRUE(level);
}

TEST_P(Steady, ReconnectionsLeaveNothingBehind) {
  // Only TCP can tell a peer that has exited from one whose connections keep failing.
  const auto with_tcp = [](Options& options) { options.transports.emplace_back("tcp"); };
  Job job(2, GetParam(), with_tcp, {{"TENSORCALL_TRANSPORTS", GetParam() + ",tcp"}}, kRank);
  const Caller persistent =
      job.agent.with_options({.retry = Retry{.attempts = 100, .backoff = 1ms, .idempotent = true}});
  expect_level(job.process(1), persistent, 1, [&](int i) {
    try {
      job.agent.call(1, "reset");
    } catch (const PeerLostError&) {
      // Only over shared memory can the reply still come.
    }
    EXPECT_EQ(persistent.call<int>(1, "echo", i), i);
  });
}

// Members take turns at `ranks` ranks, and every other one leaves without shutdown.
void expect_level_as_members_come_and_go(const std::string& transport, int ranks, Int bytes_per_member) {
  const Port port;
  Variables variables = variables_for(0, 1, port, transport);
  variables["TENSORCALL_ELASTIC"] = "1";
  const Process founder(variables, kRank);
  const auto join_as = [&](int rank) {
    Options options = options_for(rank, -1, port, transport);
    options.elastic = true;
    auto member = std::make_unique<Agent>(options);
    member->join();
    return member;
  };
  const auto come_and_go = [&](int i) {
    const auto member = join_as(2 + i % ranks);
    EXPECT_EQ(member->call<int>(0, "echo", i), i);
    if (i % 2 == 0) member->shutdown(kWaitLimit);
  };
  expect_level(founder, *join_as(1), 0, come_and_go, bytes_per_member);
}

TEST_P(Steady, MembersThatComeBackLeaveNothingBehind) {
  expect_level_as_members_come_and_go(GetParam(), 3, 0);
}

TEST(Members, ThatNeverComeBackLeaveOnlyTheirNames) {
  expect_level_as_members_come_and_go("shm", 1000, 5000);
}

// Both transports at once, since it takes a dozen seconds of doing nothing.
TEST(Pools, AndThreadsShrinkWhenIdle) {
  in_parallel(2, [](int choice) {
    // Otherwise malloc would keep the large tensors that the rank itself has made and freed.
    Pair pair(choice == 0 ? "shm" : "tcp", {{"GLIBC_TUNABLES", "glibc.malloc.mmap_threshold=1048576"}});
    const Usage source = pair.usage(kSource);
    const Usage target = pair.usage(kTarget);
    pair.agent.call(kSource, "burst", kTarget);
    EXPECT_GT(pair.usage(kTarget).threads, target.threads + 10);
    EXPECT_GT(pair.usage(kTarget).memory, target.memory + 20 * kMiB);

    const Usage slack{.memory = 8 * kMiB, .threads = 4};
    eventually([&] {
      std::this_thread::sleep_for(100ms);
      return is_within(slack, source, pair.usage(kSource)) && is_within(slack, target, pair.usage(kTarget));
    });
    EXPECT_TRUE(is_within(slack, source, pair.usage(kSource)));
    EXPECT_TRUE(is_within(slack, target, pair.usage(kTarget)));
  });
}

// A stopped peer takes only what fits in its ring or socket, so the small calls begin with the large one
// under way.
TEST_P(Steady, SmallCallsOvertakeALargeOne) {
  Pair pair(GetParam());
  const Mapping large(64 * kMiB / sizeof(float));
  pair.process(kTarget).stop();
  Future<> transfer = pair.agent.call_async(kTarget, "slowly", large.view());
  std::vector<Future<Int>> small(10);
  for (Future<Int>& each : small) each = pair.agent.call_async<Int>(kTarget, "served");
  pair.process(kTarget).resume();
  std::vector<Int> large_ones_seen(small.size());
  std::ranges::transform(small, large_ones_seen.begin(), &Future<Int>::get);
  // A handler may lose its core for as long as the rest of the transfer takes.
  EXPECT_THAT(large_ones_seen, testing::Contains(0));
  transfer.get();
  EXPECT_EQ(pair.served(), 1);
}

}  // namespace
}  // namespace tensorcall::test
