// Large values of call_all and broadcast, which peers relay. Every rank here is on one machine, so the root
// is told otherwise.

#include "agents/relay/relay.h"

#include <cmath>

#include "agents/group.h"
#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

// Floats for 2 MiB, and a last chunk that is not full.
constexpr Int kRelayed = (Int{1} << 19) + 1001;

agents::Relay& relay_of(const Agent& agent) { return detail::Group::of(agent).relay(); }

void spread(const Agent& root, int ranks_per_machine = 1) {
  relay_of(root).locate_with(
      [=](const agents::MemberInfo& member) { return std::to_string(member.rank / ranks_per_machine); });
}

// How many times the value has gone from that agent to those ranks.
Int copies_sent(const Agent& agent, const std::vector<int>& ranks) {
  std::uint64_t bytes = 0;
  for (const int rank : ranks) bytes += agent.stats(rank).sent.payload_bytes;
  return std::llround(static_cast<double>(bytes) / (kRelayed * sizeof(float)));
}

// It spoils its argument, which others may not notice.
bool check_and_spoil(const Tensor& tensor, int seed) {
  const bool is_right = has_pattern(tensor, kRelayed, seed);
  std::fill_n(tensor.data<float>(), kRelayed, -1.0F);
  return is_right;
}

void serve_check(Cluster& group, int size) {
  for (int rank = 0; rank != size; ++rank) {
    group[rank].serve("check", check_and_spoil);
    // On a busy machine, a relay's first handshake could outlast its follower's wait.
    for (int earlier = 0; earlier != rank; ++earlier) group[rank].call(earlier, "echo", 0);
  }
}

void expect_true(std::vector<Future<bool>> results) {
  for (auto& result : results) EXPECT_TRUE(result.get());
}

TEST(Route, EntersEachMachineOnceAndFormsATreeWhereAChainWouldBeSlow) {
  using agents::relay::Route;
  using Names = std::vector<std::string>;
  EXPECT_TRUE(Route::plan(Names{"a", "b"}, Route::kFewestBytes - 1).stops.empty());
  EXPECT_TRUE(Route::plan(Names{"", "a", ""}, Route::kFewestBytes).stops.empty());
  std::vector<std::vector<std::size_t>> sources;
  for (const auto& stop : Route::plan(Names{"a", "", "b", "a", "b", "b"}, Route::kFewestBytes).stops)
    sources.push_back(stop.sources);
  EXPECT_EQ(sources, (std::vector<std::vector<std::size_t>>{{}, {0}, {0}, {1, 0}, {1, 3, 0}}));

  Names many;
  for (int i = 0; i != 1000; ++i) many.push_back(std::to_string(i));
  const Route tree = Route::plan(many, Route::kFewestBytes);
  int depth = 0;
  for (std::size_t at = 999; at != 0; at = tree.stops[at].sources.at(0)) ++depth;
  EXPECT_EQ(depth, 9);
  EXPECT_EQ(Route::plan(many, std::uint64_t{1} << 30).stops[999].sources[0], 998);
}

using Relaying = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Relaying);

TEST_P(Relaying, AValueEntersEachMachineOnceAsItWasWhenTheCallWasMade) {
  Cluster group(6, GetParam());
  serve_check(group, 6);
  spread(group[0], 2);
  const Tensor tensor = pattern(kRelayed, 1);
  auto results = group[0].call_all<bool>({0, 1, 2, 3, 4, 5, 5}, "check", tensor, 1);
  fill(tensor, 2);
  expect_true(std::move(results));
  EXPECT_EQ(copies_sent(group[0], {2, 3, 4, 5}), 1);
  EXPECT_EQ(copies_sent(group[2], {4, 5}), 1);
  EXPECT_EQ(copies_sent(group[3], {4, 5}), 0);
}

TEST_P(Relaying, ABroadcastLeavesItsRootOnce) {
  Cluster group(4, GetParam(), [](Options& options) { options.checksums = true; });
  serve_check(group, 4);
  spread(group[1]);
  using Mixed = std::tuple<Tensor, std::vector<Tensor>, std::string, Reference>;
  in_parallel(4, [&](int rank) {
    Value own;
    if (rank == 1) {
      own = Value::from(Mixed(pattern(kRelayed, 3), {pattern(0), pattern(5000, 4), pattern(3, 5)}, "text",
                              group[1].keep(7)));
    }
    const auto [large, small, text, reference] = group[rank].broadcast(own, 1).as<Mixed>();
    EXPECT_TRUE(check_and_spoil(large, 3));
    EXPECT_TRUE(has_pattern(small[0], 0) && has_pattern(small[1], 5000, 4) && has_pattern(small[2], 3, 5));
    EXPECT_EQ(text, "text");
    EXPECT_EQ(group[rank].fetch<int>(reference), 7);
  });
  EXPECT_EQ(copies_sent(group[1], {0, 2, 3}), 1);
  EXPECT_TRUE(eventually([&] { return group[1].stats().kept_values == 0; }));
}

TEST(Relay, CallsKeepTheirOrderTheirCallerAndTheirDeadline) {
  struct Log {
    void note(int number, const Value& /*ballast*/) {
      const ServedCall call = ServedCall::current();
      const bool is_one_way = number % 2 != 0;
      numbers.push_back(call.caller() == 0 && (is_one_way || call.remaining() < 2 * kWaitLimit) ? number
                                                                                                : -1);
    }
    std::vector<int> get() const { return numbers; }
    std::vector<int> numbers;
  };
  static constexpr Method<&Log::note> kNote{"note"};
  static constexpr Method<&Log::get> kGet{"get"};
  // Two large calls do not fit in it.
  Cluster group(4, "tcp", [](Options& options) { options.credit_bytes = 3 << 20; });
  spread(group[0]);
  std::vector<Actor<Log>> logs;
  for (const int rank : {1, 2, 3}) {
    group[rank].serve_class<Log>("Log", {}, kNote, kGet);
    logs.push_back(group[0].create<Log>(rank, "Log"));
  }
  const Tensor tensor = pattern(kRelayed);
  for (int number = 0; number != 6; number += 2) {
    group[0].call_all(logs, "note", number, tensor);
    for (const auto& log : logs) group[0].send(log, kNote, number + 1, Value());
  }
  for (const auto& log : logs) EXPECT_THAT(group[0].call(log, kGet), testing::ElementsAre(0, 1, 2, 3, 4, 5));
  EXPECT_LT(copies_sent(group[0], {1, 2, 3}), 9);
}

TEST(Relay, AViewMayGoWithItsFutures) {
  std::atomic<int> right = 0;
  Cluster group(3, "tcp");
  spread(group[0]);
  for (const int rank : {1, 2})
    group[rank].serve("count", [&](const Tensor& tensor) { right += check_and_spoil(tensor, 1) ? 1 : 0; });
  {
    const Mapping memory(kRelayed);
    fill(memory.view(), 1);
    group[0].call_all({1, 2}, "count", memory.view());
  }
  EXPECT_TRUE(eventually([&] { return right == 2; }));
}

TEST(Relay, ATargetThatRefusesTheValueFailsAlone) {
  Cluster group(4, "tcp", [](Options& options) {
    if (options.rank == 1) options.limits.max_message_bytes = 1 << 20;
  });
  serve_check(group, 4);
  spread(group[0]);
  auto results = group[0].call_all<bool>({1, 2, 3}, "check", pattern(kRelayed, 1), 1);
  EXPECT_NOT_RUN(SerializationError, "max_message_bytes", results[0].get());
  EXPECT_TRUE(results[1].get() && results[2].get());
  for (auto& result : group[0].call_all({2, 3}, "missing", pattern(kRelayed)))
    EXPECT_FAILS(UnknownFunctionError, "'missing'", result.get());
  in_parallel(4, [&](int rank) {
    const auto receive = [&] { return group[rank].broadcast(pattern(kRelayed, rank), 0); };
    if (rank == 1) {
      EXPECT_FAILS(SerializationError, "max_message_bytes", receive());
    } else {
      EXPECT_TRUE(has_pattern(receive(), kRelayed, 0));
    }
  });
}

TEST(Relay, AClientCanBeTheRoot) {
  // The groups of other tests have the default master port.
  Cluster group(3, "tcp", [](Options& options) { options.master_port = options.rendezvous_port; });
  serve_check(group, 3);
  Options options = Options::for_client();
  options.token = group[0].options().token;
  options.transports = {"tcp"};
  options.master_port = group[0].options().master_port;
  const auto client = detail::Group::make_owner(options, detail::Group::Role::client);
  client->join();
  // A root without a machine leaves out the addresses of this one, and these names are none.
  spread(*client);
  expect_true(client->call_all<bool>({0, 1, 2}, "check", pattern(kRelayed, 1), 1));
  EXPECT_EQ(copies_sent(*client, {0, 1, 2}), 1);
}

TEST(Relay, ATargetMayBeginToLeaveWhileTheValueIsOnItsWay) {
  Cluster group(3, "tcp", [](Options& options) { options.elastic = true; });
  spread(group[0]);
  for (const int rank : {1, 2}) {
    group[rank].serve("size", [](const Tensor& tensor) { return tensor.nbytes(); });
    ASSERT_TRUE(eventually([&] { return group[0].members().size() == 3; }));
    group[0].call(rank, "echo", 0);
  }
  auto results = group[0].call_all<Int>({1, 2}, "size", pattern(kLarge));
  in_parallel(2, [&](int i) { group[i + 1].shutdown(kWaitLimit); });
  for (auto& result : results) EXPECT_EQ(result.get(), kLarge * sizeof(float));
}

// Rank 1 is frozen, so the others wait for it at first.
TEST(Relay, AFrozenOrDeadRelayIsLeftOutAndCallsThatEndMeanwhileDoNotRun) {
  Job job(4, "tcp");
  spread(job.agent);
  for (const int rank : {1, 2, 3}) job.agent.call(rank, "echo", 0);
  job.process(1).stop();
  const Tensor tensor = pattern(kRelayed, 1);
  for (auto& result : job.agent.with_options({.timeout = kBrief}).call_all({1, 2, 3}, "note", tensor))
    EXPECT_FAILS(TimeoutError, "timed out", result.get());
  for (auto& result : job.agent.call_all({1, 2, 3}, "note", std::pair(tensor, job.agent.keep(1)))) {
    EXPECT_TRUE(result.cancel());
    EXPECT_FAILS(CancelledError, "was cancelled", result.get());
  }
  auto results = job.agent.call_all({1, 2, 3}, "note", tensor);
  for (const int rank : {2, 3}) {
    const auto notes = job.agent.call<std::vector<Tensor>>(rank, "note", Value());
    ASSERT_EQ(notes.size(), 1);
    EXPECT_TRUE(has_pattern(notes[0], kRelayed, 1));
  }
  EXPECT_EQ(copies_sent(job.agent, {1, 2, 3}), 1);

  auto later = job.agent.call_all<Tensor>({1, 2, 3}, "echo", tensor);
  job.process(1).kill();
  EXPECT_THROW(results[0].get(), PeerLostError);
  EXPECT_THROW(later[0].get(), PeerLostError);
  EXPECT_TRUE(has_pattern(later[1].get(), kRelayed, 1) && has_pattern(later[2].get(), kRelayed, 1));
  EXPECT_TRUE(eventually([&] { return job.agent.stats().held_bytes == 0; }));
}

TEST(Relay, NothingIsKeptOnceTheRootHasGone) {
  Cluster group(4, "tcp");
  spread(group[3]);
  for (const int rank : {0, 1, 2}) {
    group[rank].serve("drop", [](const Value& /*value*/) {});
    group[3].call(rank, "echo", 0);
  }
  const auto calls =
      group[3].call_all({0, 1, 2}, "drop", Tensor(Buffer::allocate(64 << 20), DType::uint8, {64 << 20}));
  // This thread may be held up for the whole transfer.
  ASSERT_TRUE(eventually([&] { return relay_of(group[2]).size() != 0 || calls.back().ready(); }));
  group.destroy(3);
  for (const int rank : {0, 1, 2}) {
    EXPECT_TRUE(eventually([&] { return relay_of(group[rank]).size() == 0; }));
    EXPECT_TRUE(eventually([&] { return group[rank].stats().held_bytes == 0; }));
  }
}

}  // namespace
}  // namespace tensorcall::test
