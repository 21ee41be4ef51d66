// Running out of something gives a fallback or an Error, and all works again afterwards.

#include "tests/resources/shortage.h"

#include <sys/wait.h>

#include "tests/resources/starter.h"
#include "tests/resources/support.h"

namespace tensorcall::test {
namespace {

using testing::Each;
using testing::IsEmpty;

constexpr int kLongMs = std::chrono::duration_cast<std::chrono::milliseconds>(kWaitLimit).count();
// For what may wait until the shortage ends. On a busy machine it times out early, which is an Error too.
constexpr int kShortMs = 250;

// Nothing survives malloc failing for a few bytes, so it gets its address space before the shortage.
constexpr const char* kRoomyMalloc = "glibc.malloc.arena_max=1:glibc.malloc.top_pad=33554432";

// Why the test cannot run in this build, or null.
const char* obstacle_to(Shortage shortage) {
#ifdef __SANITIZE_ADDRESS__
  if (shortage == Shortage::descriptors) return "UBSan needs a pipe to check an object's type";
#endif
  return kSanitized && shortage == Shortage::address_space ? "a sanitizer aborts if it cannot map memory"
                                                           : nullptr;
}

struct Case {
  const char* name;
  Shortage shortage;
  // The amounts to try are multiples of `step` below `steps` of them. That many is enough for everything.
  int steps;
  Int step = 1;
  // Whether calls do without it.
  bool has_fallback = false;
};

class Short : public testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (const char* obstacle = obstacle_to(GetParam().shortage)) GTEST_SKIP() << obstacle;
  }
};

INSTANTIATE_TEST_SUITE_P(Of, Short,
                         testing::Values(Case{"Descriptors", Shortage::descriptors, 24},
                                         Case{"Threads", Shortage::threads, 7},
                                         Case{"AddressSpace", Shortage::address_space, 12, 6 * kMiB},
                                         Case{"FileSize", Shortage::file_size, 2, 400'000, true},
                                         Case{"MemoryFiles", Shortage::memfd_create, 2, 1, true},
                                         Case{"RoomInMemoryFiles", Shortage::ftruncate, 2, 1, true},
                                         Case{"CommittedMemory", Shortage::committed_memory, 2, 1, true},
                                         Case{"SharedMappings", Shortage::shared_mmap, 4}),
                         [](const auto& each) { return each.param.name; });

Stage start_short(Shortage shortage, Int amount, int rank, const std::string& transports, int wait_limit_ms) {
  const Port port;
  const Process other(variables_for(1 - rank, 2, port, transports), kRank);
  Variables variables = variables_for(rank, 2, port, transports);
  variables.insert({{"SHORTAGE", std::to_string(static_cast<int>(shortage))},
                    {"AMOUNT", std::to_string(amount)},
                    {"WAIT_LIMIT_MS", std::to_string(wait_limit_ms)},
                    // A name, so that it must be looked up.
                    {"MASTER_ADDR", "localhost"},
                    {"GLIBC_TUNABLES", kRoomyMalloc}});
  const int status = Process(variables, "resources_starter").wait();
  const auto stage = static_cast<Stage>(WIFEXITED(status) ? WEXITSTATUS(status) : 0);
  EXPECT_TRUE(stage >= Stage::construction && stage <= Stage::end)
      << "rank " << rank << " over " << transports << " with " << amount << " ended with status " << status;
  return stage;
}

TEST_P(Short, FromTheStartEndsInAFallbackOrAnError) {
  const Case& lack = GetParam();
  const int wait_limit = lack.has_fallback ? kLongMs : kShortMs;
  // Each amount gets each rank and, between the two, each transport.
  std::vector<Stage> stages(2 * lack.steps);
  constexpr int kAtOnce = 4;
  in_parallel(kAtOnce, [&](int first) {
    for (int i = first; i < std::ssize(stages); i += kAtOnce)
      stages[i] = start_short(lack.shortage, i / 2 * lack.step, i % 2,
                              (i / 2 + i) % 2 == 0 ? "shm,tcp" : "tcp", wait_limit);
  });
  if (lack.has_fallback) {
    EXPECT_THAT(stages, Each(Stage::end));
  } else if (lack.shortage != Shortage::shared_mmap) {
    EXPECT_EQ(stages.front(), Stage::construction);
  }
  EXPECT_EQ(start_short(lack.shortage, 100 * lack.steps * lack.step, 1, "shm,tcp", kLongMs), Stage::end);
}

// Rank 1 calls rank 2.
struct Neighbours : Job {
  explicit Neighbours(const std::string& transports)
      : Job(3, "tcp", {}, {{"TENSORCALL_TRANSPORTS", transports}, {"GLIBC_TUNABLES", kRoomyMalloc}}, kRank) {}

  void run_short(int rank, Shortage shortage, Int amount = 0) {
    agent.call(rank, "run short", static_cast<int>(shortage), amount);
  }
  std::string error_of_echoes(int wait_limit_ms) {
    return agent.call<std::string>(1, "echo tensors", 2, wait_limit_ms);
  }
};

TEST_P(Short, WhileConnectingOrPassingSlabsEndsWithTheShortage) {
  const Case& lack = GetParam();
  in_parallel(4, [&](int choice) {
    const int rank = 1 + choice % 2;
    const bool is_connected = choice >= 2;
    SCOPED_TRACE(testing::Message() << "rank " << rank << (is_connected ? ", connected" : ""));
    Neighbours pair("shm,tcp");
    if (is_connected) pair.agent.call(1, "relay", 2, "echo");
    pair.run_short(rank, lack.shortage);
    // Any exception but an Error fails this call.
    const std::string error = pair.error_of_echoes(lack.has_fallback ? kLongMs : kShortMs);
    if (lack.has_fallback) {
      EXPECT_THAT(error, IsEmpty());
      // It is the acceptor that makes the rings.
      EXPECT_EQ(pair.agent.call<std::string>(1, "transport to", 2),
                rank == 2 && !is_connected ? "tcp" : "shm");
    }
    pair.run_short(rank, Shortage::none);
    EXPECT_TRUE(eventually([&] { return pair.error_of_echoes(kLongMs).empty(); }));
  });
}

// Rank 0 serves what rank 1's handlers wait for.
class Occupied : public OnEachTransport {
 protected:
  Occupied() {
    job.agent.serve("echo", [](Value value) { return value; });
    job.agent.serve("hold", [this](Responder<> responder, int) { keep(held_, std::move(responder)); });
    job.agent.serve("ignore", [this](Responder<> responder, int) { keep(ignored_, std::move(responder)); });
  }

  void run_short(Shortage shortage) { job.agent.call(1, "run short", static_cast<int>(shortage), 0); }

  bool holds(int count) {
    const std::lock_guard lock(mutex_);
    return std::ssize(held_) == count;
  }

  void release() {
    std::unique_lock lock(mutex_);
    std::vector<Responder<>> held = std::exchange(held_, {});
    lock.unlock();
    for (Responder<>& each : held) each.reply(0);
  }

  // `count` calls of "occupy" are running. All are again by the time that `meanwhile` runs.
  void expect_progress(std::vector<Future<>>& occupants, const std::function<void()>& meanwhile) {
    const int count = static_cast<int>(occupants.size());
    ASSERT_TRUE(eventually([&] { return holds(count); }));
    release();
    ASSERT_TRUE(eventually([&] { return holds(count); }));
    const std::uint64_t heard = job.agent.stats(1).received.wire_bytes;
    EXPECT_TRUE(eventually([&] { return job.agent.stats(1).received.wire_bytes > heard; }))
        << "no heartbeat came";
    meanwhile();
    release();
    for (Future<>& each : occupants) each.get();
  }

 private:
  void keep(std::vector<Responder<>>& responders, Responder<> responder) {
    const std::lock_guard lock(mutex_);
    responders.push_back(std::move(responder));
  }

  std::mutex mutex_;
  std::vector<Responder<>> held_;
  std::vector<Responder<>> ignored_;

 protected:
  Job job{
      2, GetParam(), [](Options& options) { options.heartbeat_timeout = kSanitized ? 8s : 3s; }, {}, kRank};
};
RUN_ON_EACH_TRANSPORT(Occupied);

TEST_P(Occupied, WithEveryHandlersPlaceTakenRepliesDeadlinesAndHeartbeatsGoOn) {
  std::vector<Future<>> occupants(Options().max_running_handlers);
  for (Future<>& each : occupants) each = job.agent.call_async(1, "occupy");
  Future<int> queued;
  expect_progress(occupants, [&] {
    queued = job.agent.call_async<int>(1, "echo", 1);
    EXPECT_FALSE(queued.wait(kBrief));
  });
  EXPECT_EQ(queued.get(), 1);
}

TEST_P(Occupied, WithNoThreadToBeHadRepliesDeadlinesAndHeartbeatsGoOnAndRequestsAreRefused) {
  run_short(Shortage::threads);
  // The agent may have a thread or two more than it must keep, so handlers are added until one is refused.
  std::vector<Future<>> occupants;
  for (bool refused = false; !refused;) {
    Future<> next = job.agent.call_async(1, "occupy");
    ASSERT_TRUE(eventually(
        [&] { return (refused = next.ready()) || holds(static_cast<int>(occupants.size()) + 1); }));
    if (!refused) {
      occupants.push_back(std::move(next));
    } else {
      EXPECT_FAILS(OverloadedError, "cannot start a thread", next.get());
    }
  }
  EXPECT_FALSE(occupants.empty());
  expect_progress(occupants, [&] {
    const std::uint64_t before = messages(job.agent.stats(1).sent);
    const Caller twice = job.agent.with_options({.retry = Retry{.attempts = 2, .backoff = 1ms}});
    EXPECT_NOT_RUN(OverloadedError, "ulimit -u", twice.call(1, "make", 1));
    EXPECT_GE(messages(job.agent.stats(1).sent), before + 2);
  });
  const Caller persistent = job.agent.with_options({.retry = Retry{.attempts = 20, .backoff = 1ms}});
  EXPECT_EQ(persistent.call<Int>(1, "served"), 0);
}

TEST_P(Occupied, WithNoThreadToBeHadAContinuationRunsAndItsOwnCallTimesOut) {
  run_short(Shortage::threads);
  EXPECT_TRUE(job.agent.call<bool>(1, "wait for a continuation that waits"));
}

// The transport plays no part.
using Crowded = Occupied;
INSTANTIATE_TEST_SUITE_P(, Crowded, testing::Values("shm"));

// Their credit is free again, so nothing else would stop a sender.
TEST_P(Crowded, HandlersThatWaitInTheLibraryTakeOnlySoManyThreads) {
  if (kSanitized) GTEST_SKIP() << "a sanitizer takes megabytes for each of thousands of threads";
  constexpr int kMost = 256 + 4096;
  std::vector<Future<>> calls(kMost + 100);
  for (Future<>& each : calls) each = job.agent.call_async(1, "relay", 0, "hold");
  EXPECT_FAILS(OverloadedError, "cannot start a thread", calls.back().get());
  EXPECT_LT(Usage::of(job.process(1)).threads, kMost + 10);
  EXPECT_TRUE(eventually([&] {
    release();
    return std::all_of(calls.begin(), calls.end() - 1, [](const Future<>& each) { return each.ready(); });
  }));
  EXPECT_NO_THROW(calls.front().get());
}

}  // namespace
}  // namespace tensorcall::test
