// Members of a group with a fixed size that die, freeze or lose their connections.

#include <future>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Faults = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Faults);

// Short enough to wait for. A busy machine may miss it, so the tests take a peer that is lost for a moment.
constexpr Duration kHeartbeat = 300ms;

Caller persistent(const Agent& agent) {
  return agent.with_options({.retry = Retry{1 << 30, 1ms, 20ms, true}});
}

// Rank 0 and all but the last rank in processes, so that the test can outlive them.
class Survivor {
  Port port_;
  std::vector<std::unique_ptr<Process>> processes_;

 public:
  Survivor(int size, const std::string& transport, const Variables& variables = {})
      : agent(options_with(variables, options_for(size - 1, size, port_, transport))) {
    for (int rank = 0; rank < size - 1; ++rank) {
      Variables all = variables;
      all.merge(variables_for(rank, size, port_, transport));
      processes_.push_back(std::make_unique<Process>(all));
    }
    agent.join();
    // Rank 0 must not fail before it has told every rank.
    for (int rank = 1; rank < size - 1; ++rank) persistent(agent).call(rank, "pid");
  }

  Process& process(int rank) { return *processes_.at(rank); }
  bool shrinks_to(std::size_t size) const {
    return eventually([&] { return agent.members().size() == size; });
  }

  Agent agent;

 private:
  static Options options_with(const Variables& variables, Options options) {
    if (!variables.empty()) options.heartbeat_timeout = options.eviction_timeout.emplace(kHeartbeat);
    return options;
  }
};

const Variables kQuickToEvict = {{"TENSORCALL_HEARTBEAT_TIMEOUT", "0.3"},
                                 {"TENSORCALL_EVICTION_TIMEOUT", "0.3"}};

// Nothing but the fault can end its calls before the test gives up.
void without_timers(Options& options) { options.call_timeout = options.heartbeat_timeout = kNoTimeout; }

void quick_to_notice(Options& options) {
  options.heartbeat_timeout = kHeartbeat;
  options.eviction_timeout = kNoTimeout;
}

// Debian's UCX 1.13 fails an assertion if one of its sockets is reset in the middle of its own handshake.
void reset_when_open(Cluster& group, int size) {
  for (int pair = 0; pair < size * size; ++pair) {
    EXPECT_TRUE(eventually([&] {
      const PeerStats stats = group[pair / size].stats(pair % size);
      return stats.transport != "ucx" || !stats.lanes.empty();
    }));
  }
  reset_connections();
}

TEST_P(Faults, AKilledPeerFailsCallsWithoutTheHelpOfATimeout) {
  Job job(4, GetParam(), without_timers);
  auto sent = job.agent.call_async(1, "ignore");
  job.agent.call(1, "echo", 0);
  job.process(2).stop();
  auto connecting = job.agent.call_async(2, "echo", 0);
  for (const int rank : {1, 2, 3}) job.process(rank).kill();
  auto first = job.agent.call_async(3, "echo", 0);
  ASSERT_TRUE(sent.wait(kWaitLimit) && connecting.wait(kWaitLimit) && first.wait(kWaitLimit));
  EXPECT_MAY_HAVE_RUN(PeerLostError, "rank 1", sent.get());
  EXPECT_NOT_RUN(PeerLostError, "rank 2", connecting.get());
  EXPECT_NOT_RUN(PeerLostError, "rank 3", first.get());
}

TEST_P(Faults, CallsToAKilledPeerFailThoughTheCoordinatorIsFrozen) {
  Survivor group(3, GetParam());
  group.process(0).stop();
  group.process(1).kill();
  EXPECT_FAILS(PeerLostError, "rank 1", group.agent.call(1, "echo", 0));
  EXPECT_NOT_RUN(PeerLostError, "no transport reaches", group.agent.call(1, "echo", 0));
}

TEST_P(Faults, TheOthersCarryOnAndShutDownAsOneCoordinatorAfterAnotherIsKilled) {
  Survivor group(5, GetParam());
  for (const int rank : {0, 1}) {
    group.process(rank).kill();
    EXPECT_TRUE(group.shrinks_to(4 - rank));
    EXPECT_EQ(group.agent.call<int>(2, "forward", "worker3", "pid"), group.process(3).id());
  }
  group.agent.shutdown(kWaitLimit);
  for (const int rank : {2, 3}) EXPECT_EQ(group.process(rank).wait(), 0);
}

TEST_P(Faults, ShutdownEndsWhenTheLastRanksThatItWaitsForAreKilled) {
  Survivor group(4, GetParam());
  for (const int rank : {0, 1}) group.process(rank).stop();
  auto shutdown = std::async(std::launch::async, [&] { group.agent.shutdown(kWaitLimit); });
  EXPECT_EQ(shutdown.wait_for(kBrief), std::future_status::timeout);
  for (const int rank : {1, 0}) group.process(rank).kill();
  shutdown.get();
  EXPECT_EQ(group.process(2).wait(), 0);
}

TEST_P(Faults, AFrozenPeerIsFoundByHeartbeatsAndWorksAgainWhenItResumes) {
  Job job(3, GetParam(), quick_to_notice);
  persistent(job.agent).call(1, "echo", 0);
  for (const int rank : {1, 2}) job.process(rank).stop();
  const Caller patient = job.agent.with_options({.timeout = kNoTimeout});
  EXPECT_FAILS(PeerLostError, "heartbeat_timeout", patient.call(1, "echo", pattern(kLarge)));
  for (const int rank : {1, 2})
    EXPECT_NOT_RUN(PeerLostError, "frozen or cut off", patient.call(rank, "echo", 0));
  for (const int rank : {1, 2}) {
    job.process(rank).resume();
    EXPECT_TRUE(has_pattern(persistent(job.agent).call<Tensor>(rank, "echo", pattern(1000)), 1000));
  }
  EXPECT_EQ(job.agent.members().size(), 3);
}

TEST_P(Faults, BusyHandlersAndIdleConnectionsAreNotDeaths) {
  Gate gate;
  // Only one side is strict, and the other must learn that from the handshake.
  Cluster group(2, GetParam(), [](Options& options) {
    options.max_running_handlers = 1;
    if (options.rank == 0) options.heartbeat_timeout = 1s;
  });
  group[1].serve("block", [&] { gate.pass(); });
  auto future = group[0].call_async(1, "block");
  EXPECT_FALSE(future.wait(2500ms));
  gate.open();
  EXPECT_NO_THROW(future.get());
}

TEST_P(Faults, ShutdownGoesOnWithoutAFrozenCoordinatorWhichEndsTooWhenItResumes) {
  Survivor group(2, GetParam(), kQuickToEvict);
  group.process(0).stop();
  group.agent.shutdown(kWaitLimit);
  group.process(0).resume();
  EXPECT_EQ(group.process(0).wait(), 0);
}

TEST_P(Faults, ShutdownGoesOnWithoutAFrozenFollower) {
  Job job(2, GetParam(),
          [](Options& options) { options.heartbeat_timeout = options.eviction_timeout.emplace(kHeartbeat); });
  job.process(1).stop();
  job.agent.shutdown(kWaitLimit);
  EXPECT_EQ(job.agent.members().size(), 1);
}

TEST_P(Faults, ConnectionsThatWereResetOpenAgainAndNobodyHasLeft) {
  std::atomic<int> changes{0};
  Cluster group(3, GetParam());
  for (int rank = 0; rank < 3; ++rank) group[rank].watch_members([&](const MemberChange&) { ++changes; });
  for (int round = 0; round < 10; ++round) {
    for (int pair = 0; pair < 9; ++pair)
      EXPECT_EQ(persistent(group[pair / 3]).call<int>(pair % 3, "echo", 1), 1);
    reset_when_open(group, 3);
  }
  group.shutdown();
  EXPECT_EQ(changes, 9) << group.log();
}

TEST_P(Faults, CallsToAKilledMemberThatOnlyDialledOutFailWithoutTheHelpOfATimeout) {
  const Port port;
  Variables variables = variables_for(1, 2, port, GetParam());
  variables["TENSORCALL_DIAL_ONLY"] = "1";
  Process hidden(variables);
  Options options = options_for(0, 2, port, GetParam());
  without_timers(options);
  Agent agent(options);
  agent.join();
  agent.call(1, "echo", 0);
  hidden.kill();
  for (int i = 0; i != 2; ++i) {
    auto call = agent.call_async(1, "echo", 0);
    ASSERT_TRUE(call.wait(kWaitLimit / 2));
    EXPECT_FAILS(PeerLostError, "rank 1", call.get());
  }
}

TEST_P(Faults, AMemberThatOnlyDialsOutCanBeCalledEvenAfterAReset) {
  Cluster group(4, GetParam(), [](Options& options) { options.dial_only = options.rank >= 2; });
  for (int round = 0; round < 2; ++round) {
    for (const int rank : {0, 1}) {
      const Caller caller = round == 0 ? Caller(group[rank]) : persistent(group[rank]);
      EXPECT_TRUE(has_pattern(caller.call<Tensor>(2, "echo", pattern(100000)), 100000));
    }
    if (round == 0) {
      EXPECT_NOT_RUN(PeerLostError, "nor can it dial back", group[3].call(2, "echo", 0));
      reset_when_open(group, 4);
    }
  }
}

#ifdef TENSORCALL_HAS_UCX

// A connection's first calls may go by TCP.
void await_ucx(Agent& agent, int rank) {
  ASSERT_TRUE(eventually([&] {
    agent.call(rank, "echo", 0);
    return !agent.stats(rank).lanes.empty();
  }));
}

TEST(UcxFaults, ACallToAFrozenPeerEndsAtItsDeadlineAndItsMemoryIsNotReadWhenThePeerResumes) {
  Job job(2, "ucx");
  // The first is all with UCX when its call ends, and the second only in part.
  for (const Int floats : {kLarge / 8, kLarge}) {
    await_ucx(job.agent, 1);
    job.process(1).stop();
    Tensor tensor = pattern(floats);
    const Tensor view = Tensor::view(tensor.data<float>(), {floats});
    EXPECT_FAILS(TimeoutError, "note", job.agent.with_options({.timeout = 100ms}).call(1, "note", view));
    fill(tensor, 7);
    job.process(1).resume();
  }
  EXPECT_TRUE(has_pattern(job.agent.call<Tensor>(1, "echo", pattern(kLarge / 8)), kLarge / 8));
  for (const Tensor& kept : job.agent.call<std::vector<Tensor>>(1, "note", Value()))
    EXPECT_TRUE(has_pattern(kept, kept.numel()));
  await_ucx(job.agent, 1);
}

TEST(UcxFaults, APeerThatIsKilledInTheMiddleOfATransferFailsTheCall) {
  Job job(2, "ucx", without_timers);
  await_ucx(job.agent, 1);
  job.process(1).stop();
  const std::uint64_t before = job.agent.stats(1).sent.wire_bytes;
  auto call = job.agent.call_async(1, "echo", pattern(kLarge));
  ASSERT_TRUE(eventually([&] { return job.agent.stats(1).sent.wire_bytes > before + kLarge; }));
  job.process(1).kill();
  ASSERT_TRUE(call.wait(kWaitLimit));
  EXPECT_FAILS(PeerLostError, "rank 1", call.get());
}

TEST(UcxFaults, APairThatUcxCannotJoinSaysSoAndUsesTcp) {
  std::atomic<bool> has_warned{false};
  const auto watch_log = [&](Options& options) {
    options.log_level = LogLevel::warning;
    options.log = [&](LogLevel /*level*/, std::string_view line) {
      if (line.find("UCX cannot start on nosuch0") != line.npos) has_warned = true;
    };
  };
  Job job(2, "ucx", watch_log, {{"UCX_NET_DEVICES", "nosuch0"}, {"UCX_LOG_LEVEL", "fatal"}});
  EXPECT_TRUE(has_pattern(job.agent.call<Tensor>(1, "echo", pattern(kLarge)), kLarge));
  EXPECT_TRUE(eventually([&] { return has_warned.load(); }));
  EXPECT_THAT(job.agent.stats(1).lanes, testing::IsEmpty());
}

TEST(UcxFaults, ARankThatCannotLoadUcxTakesTheNextTransport) {
  Job job(2, "ucx",
          [](Options& options) {
            options.transports = {"ucx", "tcp"};
          },
          {{"TENSORCALL_TRANSPORTS", "ucx,tcp"}, {"TENSORCALL_UCX_LIBRARY", "/nowhere/libucp.so.0"}});
  job.agent.call(1, "echo", 0);
  EXPECT_EQ(job.agent.stats(1).transport, "tcp");
}

TEST(UcxFaults, ItIsRefusedWhereAllMustBeEncrypted) {
  const Port port;
  Options options = options_for(0, 1, port, "ucx");
  options.tls = true;
  EXPECT_FAILS(UsageError, "'ucx', which tls cannot encrypt", Agent(options).join());
}

#endif

}  // namespace
}  // namespace tensorcall::test
