#include <future>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

std::string address_of(const Agent& agent) {
  return "127.0.0.1:" + std::to_string(agent.options().master_port);
}

Options client_of(const Agent& agent) {
  Options options = Options::for_client();
  options.token = agent.options().token;
  options.job_id = agent.options().job_id;
  options.transports = agent.options().transports;
  options.join_timeout = kWaitLimit;
  return options;
}

// The groups of other tests have the default.
void own_master_port(Options& options) { options.master_port = options.rendezvous_port; }

using Clients = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Clients);

TEST_P(Clients, CallAnyMemberAndAreNone) {
  for (const int size : {1, 3}) {
    Cluster group(size, GetParam(), own_master_port);
    group[size - 1].serve("caller", [] { return ServedCall::current().caller(); });
    const Client client(address_of(group[0]), client_of(group[0]));
    EXPECT_EQ(client.members(), group[0].members());
    EXPECT_EQ(client.call<int>(size - 1, "caller"), -1);
    EXPECT_TRUE(has_pattern(client.call<Tensor>("worker0", "echo", pattern(kLarge, 1)), kLarge, 1));
    EXPECT_EQ(group[0].stats().functions["echo"].served.calls, 1);
    EXPECT_EQ(group[0].world_size(), size);
    EXPECT_FAILS(UsageError, "no member of the group is named", client.call("nobody", "echo", 0));
    EXPECT_FAILS(UsageError, "a client is no member", client.barrier());
  }
}

TEST_P(Clients, HoldUpNoShutdown) {
  Gate gate;
  Cluster group(2, GetParam(), own_master_port);
  group[1].serve("block", [&] { gate.pass(); });
  group[0].serve("endless", []() -> Generator<int> {
    while (true) co_yield 0;
  });
  const Client client(address_of(group[0]), client_of(group[0]));
  auto blocked = client.call_async(1, "block");
  auto stream = client.stream(0, "endless");
  ASSERT_TRUE(gate.await_arrivals(1) && stream.next());
  auto busy = std::async(std::launch::async, [&] {
    while (true) client.call(0, "echo", 0);
  });
  group.shutdown();
  EXPECT_MAY_HAVE_RUN(PeerLostError, "block", blocked.get());
  EXPECT_THROW(busy.get(), PeerLostError);
  gate.open();
}

TEST(Client, HoldsItsReferencesUntilItGoes) {
  Cluster group(2, "shm", own_master_port);
  {
    const Client client(address_of(group[0]), client_of(group[0]));
    const Reference made = client.remote(1, "echo", 5);
    const auto passed = client.call<Reference>(0, "echo", made);
    EXPECT_EQ(client.fetch<int>(passed), 5);
    // It outlives its client, which therefore never says that it has dropped it.
    const Reference kept = [&] {
      const Client other(address_of(group[0]), client_of(group[0]));
      Reference own = other.remote(1, "echo", 6);
      other.fetch(own);
      return own;
    }();
    EXPECT_TRUE(eventually([&] { return group[1].stats().kept_values == 1; }));
    EXPECT_EQ(client.fetch<int>(made), 5);
  }
  EXPECT_TRUE(eventually([&] { return group[1].stats().kept_values == 0; }));
}

TEST(Client, FollowsAnElasticGroupBeyondItsFirstMember) {
  const Port port;
  const auto member = [&](int rank, const std::string& name, int answer) {
    Options options = options_for(rank, -1, port);
    own_master_port(options);
    options.elastic = true;
    options.name = name;
    auto agent = std::make_unique<Agent>(options);
    agent->serve("answer", [answer] { return answer; });
    agent->join();
    return agent;
  };
  auto founder = member(0, "founder", 0);
  const Client client(address_of(*founder), client_of(*founder));
  auto late = member(1, "late", 1);
  EXPECT_EQ(client.call<int>("late", "answer"), 1);
  late.reset();
  late = member(1, "late", 2);
  EXPECT_EQ(client.with_options({.retry = Retry{.attempts = 50, .max_backoff = 200ms, .idempotent = true}})
                .call<int>("late", "answer"),
            2);
  founder.reset();
  EXPECT_TRUE(eventually([&] { return client.members().size() == 1; }));
  EXPECT_EQ(client.call<int>("late", "answer"), 2);
}

TEST(Client, ProvesTheTokenAndIgnoresALaunchersVariables) {
  const ScopedVariables other_job(
      {{"RANK", "oops"}, {"WORLD_SIZE", "9"}, {"MASTER_PORT", "1"}, {"TENSORCALL_JOB_ID", "other"}});
  Cluster group(2, "tcp", own_master_port);
  Options options = Options::for_client();
  options.token = "another token";
  EXPECT_FAILS(JoinError, "different token", Client(address_of(group[0]), options));
  options.token = group[0].options().token;
  EXPECT_EQ(Client(address_of(group[0]), options).call<int>(1, "echo", 4), 4);
  EXPECT_FAILS(UsageError, "must be HOST, HOST:PORT", Client("node0:port", options));
  options.group = "other";
  options.join_timeout = kBrief;
  EXPECT_FAILS(JoinError, "the group there has no name", Client(address_of(group[0]), options));
}

TEST(NamedGroups, StayApartInWhateverOrderTheirRanksStartThem) {
  const Port port;
  std::array<std::unique_ptr<Agent>, 4> agents;
  const auto library_of = [](int index) {
    return std::string(index == 0 || index == 3 ? "first" : "second");
  };
  in_parallel(4, [&](int index) {
    Options options = options_for(index / 2, 2, port);
    own_master_port(options);
    options.rendezvous_port = 0;
    options.group = library_of(index);
    agents.at(index) = std::make_unique<Agent>(options);
    agents.at(index)->serve("library", [name = options.group] { return name; });
    agents.at(index)->join();
  });
  for (int index = 0; index < 4; ++index) {
    EXPECT_EQ(agents.at(index)->call<std::string>(1 - index / 2, "library"), library_of(index));
    Options options = client_of(*agents[0]);
    options.group = library_of(index);
    EXPECT_EQ(Client(address_of(*agents[0]), options).call<std::string>(1, "library"), library_of(index));
  }
  Options options = options_for(0, 1, port);
  options.group = "a/b";
  EXPECT_FAILS(UsageError, "group is 'a/b'", Agent{options});
}

}  // namespace
}  // namespace tensorcall::test
