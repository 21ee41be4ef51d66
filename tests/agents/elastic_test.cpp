// Groups of no fixed size, whose members come and go.

#include <future>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Names = std::vector<std::string>;
using testing::ElementsAre;

// What a member has been told, such as "+a" and "-a".
class Changes {
 public:
  void watch(Agent& agent) {
    agent.watch_members([this](const MemberChange& change) {
      const std::lock_guard lock(mutex_);
      seen_ += (change.kind == MemberChange::Kind::joined ? "+" : "-") + change.member.name;
    });
  }

  testing::AssertionResult become(const std::string& expected) {
    if (eventually([&] { return seen() == expected; })) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "they are " << seen();
  }

 private:
  std::string seen() {
    const std::lock_guard lock(mutex_);
    return seen_;
  }

  std::mutex mutex_;
  std::string seen_;
};

class Elastic : public OnEachTransport {
 protected:
  Options options(const std::string& name, int rank = -1) const {
    Options options = options_for(rank, -1, port_, GetParam());
    options.elastic = true;
    options.name = name;
    return options;
  }

  static std::unique_ptr<Agent> join(const Options& options) {
    auto agent = std::make_unique<Agent>(options);
    agent->serve("echo", [](Value value) { return value; });
    agent->serve("pid", [] { return ::getpid(); });
    agent->join();
    return agent;
  }

  std::unique_ptr<Process> start(const std::string& name, int rank) const {
    Variables variables = variables_for(rank, 1, port_, GetParam());
    variables.erase("WORLD_SIZE");
    if (rank == -1) variables.erase("RANK");
    variables.insert({{"TENSORCALL_ELASTIC", "1"}, {"NAME", name}});
    return std::make_unique<Process>(variables);
  }

  static testing::AssertionResult comes_to_know(const Agent& agent, const Names& expected) {
    Names names;
    const bool does = eventually([&] {
      names.clear();
      for (const Member& member : agent.members()) names.push_back(member.name);
      return names == expected;
    });
    return does ? testing::AssertionSuccess() : testing::AssertionFailure() << testing::PrintToString(names);
  }

  Changes changes_;

 private:
  Port port_;
};

RUN_ON_EACH_TRANSPORT(Elastic);

TEST_P(Elastic, MembersJoinAndLeaveAtAnyTimeAndEachChangeIsTold) {
  Agent founder(options("hub", 0));
  changes_.watch(founder);
  founder.join();
  EXPECT_EQ(founder.world_size(), 1);
  EXPECT_FAILS(UsageError, "no member of the group is named 'a'", founder.call("a", "echo", 1));
  const auto a = join(options("a"));
  auto b = join(options("b"));
  EXPECT_THAT((std::array{a->rank(), b->rank(), b->world_size()}), ElementsAre(1, 2, 3));
  EXPECT_EQ(b->call<int>("a", "echo", 1), 1);
  EXPECT_TRUE(comes_to_know(*a, {"hub", "a", "b"}));
  EXPECT_EQ(a->call<int>("b", "echo", 1), 1);

  a->shutdown(kWaitLimit);
  EXPECT_TRUE(comes_to_know(*b, {"hub", "b"}));
  EXPECT_NOT_RUN(PeerLostError, "rank 1 (a)", b->call("a", "echo", 1));
  EXPECT_EQ(join(options("c"))->rank(), 3);
  EXPECT_TRUE(changes_.become("+hub+a+b-a+c-c"));
}

TEST_P(Elastic, ACallbackThatComesLateHearsWhoIsThereAndMayMakeCalls) {
  std::promise<int> answer;
  const auto hub = join(options("hub", 0));
  Options quiet = options("a", 5);
  quiet.log = [](LogLevel, std::string_view) {};
  const auto a = join(quiet);
  changes_.watch(*a);
  a->watch_members([](const MemberChange&) { throw std::runtime_error("this must not stop the others"); });
  a->watch_members([](const MemberChange& change) { throw change.kind; });
  a->watch_members([&](const MemberChange& change) {
    if (change.kind == MemberChange::Kind::joined && change.member.name == "b")
      answer.set_value(a->call<int>(change.member.rank, "echo", 7));
  });
  const auto b = join(options("b", 3));
  EXPECT_EQ(answer.get_future().get(), 7);
  EXPECT_TRUE(changes_.become("+hub+a+b"));
}

TEST_P(Elastic, MembersMayStartBeforeRankZeroAndAllAtOnce) {
  std::vector<std::unique_ptr<Agent>> agents(8);
  in_parallel(8, [&](int i) { agents[i] = join(options("", i == 7 ? 0 : -1)); });
  for (const auto& agent : agents) {
    ASSERT_TRUE(eventually([&] { return agent->world_size() == 8; }));
    for (int rank = 0; rank < 8; ++rank) EXPECT_EQ(agent->call<int>(rank, "echo", rank), rank);
  }
  in_parallel(8, [&](int i) { agents[i]->shutdown(kWaitLimit); });
}

TEST_P(Elastic, RefusesANameOrRankThatIsInUseAndAMemberThatIsNotElastic) {
  const auto hub = join(options("hub", 0));
  changes_.watch(*hub);
  const auto a = join(options("a", 1));
  EXPECT_FAILS(JoinError, "rank 1 is named 'a' already", join(options("a", 2)));
  EXPECT_FAILS(JoinError, "rank 0 is named 'hub' already", join(options("hub", 2)));
  EXPECT_FAILS(JoinError, "two processes claim rank 1", join(options("b", 1)));
  Options fixed = options("b", 2);
  fixed.elastic = false;
  fixed.world_size = 3;
  EXPECT_FAILS(JoinError, "TENSORCALL_ELASTIC", join(fixed));
  EXPECT_EQ(hub->call<int>("a", "echo", 1), 1);
  EXPECT_TRUE(changes_.become("+hub+a"));
}

TEST_P(Elastic, LeavingFinishesTheCallsThatWereTakenAndRefusesNewOnes) {
  Gate gate;
  const auto hub = join(options("hub", 0));
  const auto a = join(options("a", 1));
  const auto unconnected = join(options("b", 2));
  a->serve("block", [&] { gate.pass(); });
  auto taken = hub->call_async("a", "block");
  ASSERT_TRUE(gate.await_arrivals(1));
  auto shutdown = std::async(std::launch::async, [&] { a->shutdown(kWaitLimit); });
  EXPECT_TRUE(eventually(
      [&] { return fails(typeid(PeerLostError), "is leaving", false, [&] { hub->call("a", "echo", 1); }); }));
  EXPECT_NOT_RUN(PeerLostError, "is leaving", unconnected->call("a", "echo", 1));
  gate.open();
  EXPECT_NO_THROW(taken.get());
  shutdown.get();
}

TEST_P(Elastic, AKilledWorkerTakesItsNameBackAsANewIncarnation) {
  const auto hub = join(options("hub", 0));
  changes_.watch(*hub);
  auto worker = start("a", -1);
  ASSERT_TRUE(comes_to_know(*hub, {"hub", "a"}));
  const Member first = hub->members().back();
  auto unanswered = hub->call_async("a", "ignore");
  hub->call("a", "pid");
  worker->kill();
  EXPECT_MAY_HAVE_RUN(PeerLostError, "rank 1 (a)", unanswered.get());

  auto retried = hub->with_options({.retry = Retry{.attempts = 1 << 30, .backoff = 1ms, .max_backoff = 20ms}})
                     .call_async<int>("a", "pid");
  worker = start("a", -1);
  EXPECT_EQ(retried.get(), worker->id());
  EXPECT_TRUE(changes_.become("+hub+a-a+a"));
  EXPECT_EQ(hub->members().back().rank, first.rank);
  EXPECT_NE(hub->members().back().incarnation, first.incarnation);
  hub->call("a", "leave");
  EXPECT_EQ(worker->wait(), 0);
}

TEST_P(Elastic, ANewIncarnationNeverGetsTheOldOnesReplies) {
  std::array<std::promise<Responder<int>>, 2> responders;
  const auto hub = join(options("hub", 0));
  hub->serve("later", [&](Responder<int> responder, int life) {
    responders.at(life).set_value(std::move(responder));
  });
  auto a = join(options("a", 1));
  a->call_async(0, "later", 0);
  Responder<int> for_the_old = responders[0].get_future().get();
  a.reset();
  a = join(options("a", 1));
  // Each is the first call of its agent, so they have one id.
  auto future = a->call_async<int>(0, "later", 1);
  Responder<int> for_the_new = responders[1].get_future().get();
  for_the_old.reply(0);
  for_the_new.reply(1);
  EXPECT_EQ(future.get(), 1);
}

TEST_P(Elastic, MembersKeepWorkingWhenRankZeroDiesAndFindItsSuccessor) {
  auto hub = start("hub", 0);
  const auto a = join(options("a", 1));
  const auto b = start("b", 2);
  const auto c = start("c", 3);
  ASSERT_TRUE(comes_to_know(*a, {"hub", "a", "b", "c"}));
  // They must have heard from rank 0 too.
  for (const char* name : {"b", "c"}) a->call(name, "pid");
  hub->kill();
  const auto agree_on = [&](const Names& names) {
    return comes_to_know(*a, names) && eventually([&] { return a->call<Names>("b", "members") == names; });
  };
  EXPECT_TRUE(agree_on({"a", "b", "c"}));
  EXPECT_EQ(a->call<int>("b", "forward", "c", "pid"), c->id());
  c->kill();
  EXPECT_TRUE(agree_on({"a", "b"}));

  hub = start("hub", 0);
  EXPECT_TRUE(agree_on({"hub", "a", "b"}));
  const auto d = join(options("d"));
  EXPECT_TRUE(agree_on({"hub", "a", "b", "d"}));
  EXPECT_EQ(d->call<int>("b", "forward", "hub", "pid"), hub->id());
}

TEST_P(Elastic, AFrozenMemberIsEvictedAndComesBackWhenItResumes) {
  Options strict = options("hub", 0);
  strict.heartbeat_timeout = strict.eviction_timeout.emplace(500ms);
  const auto hub = join(strict);
  const auto a = start("a", 1);
  ASSERT_TRUE(comes_to_know(*hub, {"hub", "a"}));
  a->stop();
  EXPECT_TRUE(comes_to_know(*hub, {"hub"}));
  a->resume();
  EXPECT_TRUE(comes_to_know(*hub, {"hub", "a"}));
  EXPECT_EQ(hub->with_options({.retry = Retry{.idempotent = true}}).call<int>("a", "pid"), a->id());
}

TEST_P(Elastic, NobodyTakesOverFromASilentRankZeroUntilItIsKnownToHaveExited) {
  auto hub = start("hub", 0);
  Options strict = options("a", 1);
  strict.heartbeat_timeout = strict.eviction_timeout.emplace(500ms);
  const auto a = join(strict);
  changes_.watch(*a);
  hub->stop();
  EXPECT_TRUE(changes_.become("+hub+a-a-hub"));
  EXPECT_EQ(a->world_size(), 0);
  hub->resume();
  EXPECT_TRUE(comes_to_know(*a, {"hub", "a"}));
  hub->stop();
  EXPECT_TRUE(comes_to_know(*a, {}));
  hub->kill();
  EXPECT_TRUE(comes_to_know(*a, {"a"}));
}

TEST_P(Elastic, AFrozenMemberThatWasReplacedIsPutOutWhenItResumes) {
  Options strict = options("hub", 0);
  strict.heartbeat_timeout = 500ms;
  const auto hub = join(strict);
  const auto frozen = start("a", 1);
  ASSERT_TRUE(comes_to_know(*hub, {"hub", "a"}));
  frozen->stop();
  const auto replacement = join(options("a", 1));
  const Member member = replacement->members().back();
  frozen->resume();
  const Caller caller = hub->with_options({.retry = Retry{.idempotent = true}});
  for (int i = 0; i < 100; ++i) {
    EXPECT_EQ(caller.call<int>("a", "pid"), ::getpid());
    std::this_thread::sleep_for(2ms);
  }
  EXPECT_EQ(hub->members().back(), member);
}

TEST_P(Elastic, AMemberThatOnlyDialsOutCanBeCalledAlsoWithoutRankZero) {
  auto hub = join(options("hub", 0));
  Options hidden = options("hidden", 1);
  hidden.dial_only = true;
  const auto client = join(hidden);
  const auto a = join(options("a", 2));
  const auto b = join(options("b", 3));
  EXPECT_EQ(a->call<int>("hidden", "echo", 1), 1);
  hub.reset();
  for (const Agent* agent : {client.get(), b.get()}) EXPECT_TRUE(comes_to_know(*agent, {"hidden", "a", "b"}));
  EXPECT_EQ(b->with_options({.retry = Retry{.attempts = 20}}).call<int>("hidden", "echo", 1), 1);
}

}  // namespace
}  // namespace tensorcall::test
