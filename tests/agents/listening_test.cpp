// The interface and the ports on which agents listen. host_names_test.cpp has the name server.

#include <list>

#include "tests/agents/meeting.h"

namespace tensorcall::test {
namespace {

// Neighbouring ports that no other program gets.
struct Range {
  explicit Range(std::size_t count) {
    while (ports.size() < count) {
      ports.emplace_back(ports.empty() ? 0 : ports.back().number() + 1);
      if (ports.back().number() == 0) ports.clear();
    }
  }
  PortRange get() const { return {ports.front().number(), ports.back().number()}; }

  std::list<Port> ports;
};

TEST(Interface, IsTheOnlyOneThatTakesCalls) {
  const Port for_observers;
  Cluster group(2, "tcp", [&](Options& options) {
    options.master_addr = "debian.test";
    options.observer_port = for_observers.number();
    options.network_interface = "lo";
  });
  EXPECT_THAT(listening(), testing::AllOf(testing::SizeIs(3), testing::Each(testing::Key("127.0.0.1"))));
  for (const int rank : {0, 1}) EXPECT_EQ(group[rank].call<int>(1 - rank, "echo", 5), 5);
}

TEST_F(StoreRendezvous, EveryListenerIsOnTheInterfaceAndInTheRange) {
  const Range range(4);
  const auto confined = [&](int rank) {
    Options own = options(rank, 3);
    own.transports = {"tcp", "shm"};
    own.network_interface = "lo";
    own.port_range = range.get();
    return own;
  };
  std::array early{begin_joining(confined(0)), begin_joining(confined(1))};
  EXPECT_TRUE(eventually([] { return listening().size() == 3; }));
  EXPECT_THAT(listening(),
              testing::Each(testing::Pair("127.0.0.1", testing::AllOf(testing::Ge(range.get().first),
                                                                      testing::Le(range.get().last)))));
  join_and_call(confined(2));
  for (auto& rank : early) rank.get();
}

TEST(Ports, ThatAreTakenOrMeantForTheRendezvousAreSkipped) {
  const Range range(3);
  range.ports.back().occupy();
  in_parallel(2, [&](int rank) {
    Options options = options_for(rank, 2, range.ports.front(), rank == 0 ? "tcp" : "shm");
    options.port_range = range.get();
    Agent agent(options);
    agent.join();
    if (rank == 0) {
      EXPECT_THAT(listening(), testing::ElementsAre(testing::Pair("127.0.0.1", range.get().first + 1),
                                                    testing::Pair("127.0.0.1", range.get().last)));
    }
    agent.shutdown(kWaitLimit);
  });
}

TEST_F(StoreRendezvous, ARangeThatIsUsedUpFailsJoin) {
  const Range range(1);
  Options own = options(0);
  own.port_range = range.get();
  EXPECT_FAILS(JoinError, "rank 0 finds no free port", join_and_call(own));
  range.ports.front().occupy();
  own.rank = 1;
  EXPECT_FAILS(JoinError, "Widen port_range (TENSORCALL_PORT_RANGE)", join_and_call(own));
}

}  // namespace
}  // namespace tensorcall::test
