// What only separate processes can show: memory that changes hands, and peers that stop or die.

#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using StateDict = std::map<std::string, Tensor>;
using Processes = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Processes);

constexpr Int kGift = 1 << 20;
constexpr std::uint64_t kGiftBytes = kGift * sizeof(float);

Tensor gift(Agent& agent) {
  Tensor tensor = agent.allocate({kGift}, DType::float32);
  fill(tensor, 0);
  return tensor;
}

// Undoes `count` calls of "increment".
bool was_incremented(const Tensor& tensor, float count) {
  tensor.data<float>()[0] -= count;
  return has_pattern(tensor, kGift);
}

std::uint64_t wire_bytes(const Agent& agent, int rank) {
  return agent.stats(rank).sent.wire_bytes + agent.stats(rank).received.wire_bytes;
}

// How often the threads of a process have left a core, and the clock ticks that they have used.
std::pair<Int, Int> switches_and_ticks(pid_t process) {
  const std::filesystem::path folder = "/proc/" + std::to_string(process);
  Int switches = 0;
  std::string word;
  for (const auto& task : std::filesystem::directory_iterator(folder / "task")) {
    for (std::ifstream status(task.path() / "status"); status >> word;) {
      if (word.ends_with("ctxt_switches:") && status >> word) switches += std::stoll(word);
    }
  }
  std::ifstream stat(folder / "stat");
  for (int field = 1; field < 14; ++field) stat >> word;
  Int user = 0;
  Int system = 0;
  stat >> user >> system;
  return {switches, user + system};
}

TEST_P(Processes, ExchangeAStateDict) {
  Job job(2, GetParam());
  StateDict state;
  for (int i = 0; i < 150; ++i) state["layer." + std::to_string(i)] = pattern(i % 5 == 0 ? 100000 + i : i, i);
  for (int round = 0; round < 3; ++round) {
    const auto back = job.agent.call<StateDict>(1, "echo", state);
    EXPECT_TRUE(Value::from(back) == Value::from(state));
  }
  const PeerStats stats = job.agent.stats(1);
  EXPECT_EQ(stats.transport, GetParam());
  EXPECT_EQ(stats.sent.messages(Mode::tensor_zip), 3);
  EXPECT_EQ(stats.received.messages(Mode::tensor_zip), 3);
}

TEST_P(Processes, GiveBackAndForthWithoutACopyWhereMemoryCanBeMapped) {
  Job job(2, GetParam());
  // A call that waits for its connection is let go of by a worker, which may be after its reply has come.
  job.agent.call(1, "echo", 0);
  Tensor tensor = gift(job.agent);
  for (int i = 0; i < 10; ++i) tensor = job.agent.call<Tensor>(1, "increment", give(std::move(tensor)));
  EXPECT_TRUE(was_incremented(tensor, 10));
  if (GetParam() == "shm") {
    EXPECT_LT(wire_bytes(job.agent, 1), kGiftBytes / 100);
  } else {
    EXPECT_GT(wire_bytes(job.agent, 1), 20 * kGiftBytes);
  }
}

TEST(Gifts, PassOnToAThirdProcess) {
  Job job(3, "shm");
  EXPECT_TRUE(was_incremented(job.agent.call<Tensor>(1, "pass on", give(gift(job.agent)), 2), 1));
  EXPECT_LT(wire_bytes(job.agent, 1) + job.agent.call<std::uint64_t>(1, "wire bytes", 2), kGiftBytes / 100);
}

TEST_P(Processes, CopyWhatIsNotGivenOrHasAnotherHandle) {
  Job job(2, GetParam());
  const Tensor kept = gift(job.agent);
  EXPECT_TRUE(was_incremented(job.agent.call<Tensor>(1, "increment", kept), 1));
  EXPECT_TRUE(was_incremented(job.agent.call<Tensor>(1, "increment", give(Tensor(kept))), 1));
  EXPECT_TRUE(was_incremented(job.agent.call<Tensor>(1, "increment", give(pattern(kGift))), 1));
  EXPECT_TRUE(has_pattern(kept, kGift));
}

TEST_P(Processes, CopyAGiftThatTheSenderCanStillReach) {
  Job job(2, GetParam());
  const Tensor named = give(gift(job.agent));
  EXPECT_TRUE(was_incremented(job.agent.call<Tensor>(1, "increment", named), 1));
  EXPECT_TRUE(has_pattern(named, kGift));

  std::vector<Value> items;
  items.emplace_back(give(gift(job.agent)));
  const Value list = Value::list(std::move(items));
  const std::uint64_t before = job.agent.stats(1).sent.wire_bytes;
  job.agent.call(1, "echo", list);
  EXPECT_GT(job.agent.stats(1).sent.wire_bytes - before, named.nbytes());
}

TEST_P(Processes, LeaveTensorsThatOutliveTheSenderAndTheAgent) {
  std::vector<Tensor> received;
  {
    Job job(2, GetParam());
    // Dropping the first results warms the pools, so that the later ones arrive in shared memory.
    for (int i = 0; i < 4; ++i) job.agent.call(1, "increment", pattern(kGift));
    for (int i = 0; i < 3; ++i) received.push_back(job.agent.call<Tensor>(1, "increment", pattern(kGift)));
    received.push_back(job.agent.call<Tensor>(1, "increment", give(gift(job.agent))));
    job.process(1).kill();
  }
  for (const Tensor& tensor : received) EXPECT_TRUE(was_incremented(tensor, 1));
}

TEST_P(Processes, LoseOnlyTheCallsOfAKilledPeerAndStillShutDown) {
  Job job(3, GetParam());
  auto unanswered = job.agent.with_options({.timeout = kNoTimeout}).call_async(1, "ignore");
  job.agent.call(2, "pass on", pattern(1), 1);
  job.process(1).stop();
  job.agent.send(1, "echo", 1);
  auto half_sent = job.agent.call_async(1, "echo", pattern(kLarge));
  job.process(1).kill();
  EXPECT_FAILS(PeerLostError, "'ignore' on rank 1 (worker1)", unanswered.get());
  EXPECT_FAILS(PeerLostError, "rank 1", half_sent.get());
  EXPECT_FAILS(PeerLostError, "was not sent", job.agent.call(1, "echo", 1));
  EXPECT_EQ(job.agent.stats(1).failed_sends, 1);
  EXPECT_FAILS(RemoteError, "PeerLostError", job.agent.call(2, "pass on", pattern(1), 1));
  EXPECT_EQ(job.agent.call<int>(2, "echo", 1), 1);
}

TEST_P(Processes, LetGoOfAViewWhenTheCallToAStoppedPeerTimesOut) {
  Job job(2, GetParam());
  job.agent.call(1, "note", 1);
  job.process(1).stop();
  {
    const Mapping memory(4 * kLarge);
    const Caller hasty = job.agent.with_options({.timeout = kBrief});
    auto begun = hasty.call_async(1, "note", memory.view());
    auto queued = hasty.call_async(1, "note", memory.view());
    job.agent.send(1, "note", 2);
    EXPECT_FAILS(TimeoutError, "timed out", begun.get());
    EXPECT_FAILS(TimeoutError, "timed out", queued.get());
  }
  job.agent.send(1, "note", 3);
  job.process(1).resume();
  // The serial calls behind the large ones did not wait for them in vain. A large one may arrive all the
  // same, since a copy into shared memory needs no help from the peer.
  auto notes = job.agent.call<std::vector<Value>>(1, "note", Value());
  std::erase_if(notes, [](const Value& note) { return note.kind() == Value::Kind::tensor; });
  EXPECT_TRUE(notes == (std::vector<Value>{1, 2, 3}));
  EXPECT_TRUE(has_pattern(job.agent.call<Tensor>(1, "echo", pattern(kLarge)), kLarge));
}

TEST_P(Processes, LetGoOfAViewWhenItsFutureIsDroppedOrItsSendReturns) {
  Job job(2, GetParam());
  job.agent.call(1, "echo", 0);
  job.process(1).stop();
  for (const int seed : {0, 1}) {
    const Mapping memory(kLarge);
    fill(memory.view(), seed);
    if (seed == 0) job.agent.call_async(1, "note", memory.view());
    if (seed == 1) job.agent.send(1, "note", memory.view());
  }
  job.process(1).resume();
  const auto notes = job.agent.call<std::vector<Tensor>>(1, "note", Value());
  for (const int seed : {0, 1}) EXPECT_TRUE(has_pattern(notes.at(seed), kLarge, seed));
}

TEST_P(Processes, TimeOutWhileAStoppedPeerHasNotAcceptedAConnection) {
  Job job(2, GetParam());
  job.process(1).stop();
  EXPECT_FAILS(TimeoutError, "has not accepted",
               job.agent.with_options({.timeout = kBrief}).call(1, "echo", 1));
  job.process(1).resume();
  EXPECT_EQ(job.agent.call<int>(1, "echo", 1), 1);
}

TEST_P(Processes, SleepWhenIdle) {
  Job job(2, GetParam());
  for (int i = 0; i < 1000; ++i) job.agent.call(1, "echo", i);
  // A thread that spins would use about 20 ticks, and one that wakes each millisecond 200 switches. A
  // sanitizer's own thread wakes a few times.
  EXPECT_TRUE(eventually([&] {
    const auto before = switches_and_ticks(job.process(1).id());
    std::this_thread::sleep_for(200ms);
    const auto after = switches_and_ticks(job.process(1).id());
    return after.first - before.first <= 8 && after.second - before.second <= 1;
  }));
}

}  // namespace
}  // namespace tensorcall::test
