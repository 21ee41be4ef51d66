// Children that are forked from a process with agents, as a data loader's workers are.

#include <fcntl.h>

#include <cstdlib>
#include <cstring>
#include <thread>

#include "tests/agents/support.h"
#include "tests/core/child.h"

namespace {
const pid_t first_process = ::getpid();
}

// In a child, whatever the parent's other threads owned looks like a leak.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] int __lsan_is_turned_off() {
  return ::getpid() != first_process ? 1 : 0;
}

namespace tensorcall::test {
namespace {

using Forks = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Forks);

constexpr Int kSize = 1 << 16;

#ifdef __SANITIZE_THREAD__
constexpr bool kChildrenMayStartThreads = false;
#else
constexpr bool kChildrenMayStartThreads = true;
#endif
constexpr const char* kWhyNoThreads =
    "ThreadSanitizer cannot start a thread in the child of a process that has several";

// By the third time, shared memory uses a slab.
Tensor receive(Agent& agent, int seed) {
  for (int i = 0; i < 2; ++i) agent.call(1, "echo", pattern(kSize, seed));
  return agent.call<Tensor>(1, "echo", pattern(kSize, seed));
}

Tensor allocate(Agent& agent, int seed) {
  Tensor tensor = agent.allocate({kSize}, DType::float32);
  fill(tensor, seed);
  return tensor;
}

void exchange_tensors(Agent& agent) {
  for (int seed = 100; seed < 105; ++seed) {
    EXPECT_TRUE(has_pattern(receive(agent, seed), kSize, seed));
    EXPECT_TRUE(has_pattern(agent.call<Tensor>(1, "echo", give(allocate(agent, seed))), kSize, seed));
  }
}

TEST_P(Forks, AKilledParentIsLostAndFreesItsPortThoughItsChildLives) {
  const Port port;
  Child parent([&](Child& test) {
    Gate called;
    Agent agent(options_for(0, 2, port, GetParam()));
    agent.serve("ignore", [&](Responder<>) { called.pass(); });
    agent.join();
    ASSERT_TRUE(called.await_arrivals(1));
    Child([&](Child&) {
      do test.signal();
      while (test.await());
    }).wait();
  });
  Agent agent(options_for(1, 2, port, GetParam()));
  agent.join();
  Future<> call = agent.call_async(0, "ignore");
  ASSERT_TRUE(parent.await());
  parent.kill();

  EXPECT_FAILS(PeerLostError, "rank 0", call.get());
  EXPECT_FAILS(PeerLostError, "no transport reaches", agent.call(0, "ignore"));
  agent.shutdown(kWaitLimit);
  port.occupy();
  parent.signal();
  EXPECT_TRUE(parent.await()) << "the child should have outlived all of that";
}

TEST_P(Forks, NoSocketOutlivesAForkAndNoDescriptorAnExec) {
  const auto count_kept_on_exec = [] {
    int count = 0;
    for (int fd = 0; fd < 1024; ++fd) count += ::fcntl(fd, F_GETFD) == 0 ? 1 : 0;
    return count;
  };
  const int kept_on_exec = count_kept_on_exec();
  // With the job's Port, and the child's line to its parent.
  const int sockets = count_sockets() + 2;
  Job job(2, GetParam());
  exchange_tensors(job.agent);
  EXPECT_EQ(count_kept_on_exec(), kept_on_exec);
  // TensorPipe's own stay open. The tests above show that they hide no death and keep no port.
  if (GetParam() == "tensorpipe") return;
  EXPECT_TRUE(Child([&](Child&) { EXPECT_EQ(count_sockets(), sockets); }).wait());
}

TEST_P(Forks, AChildsTensorsOutliveTheParentsCopies) {
  Job job(2, GetParam());
  std::vector<Tensor> tensors{receive(job.agent, 0), allocate(job.agent, 1)};
  Child child([&](Child& parent) {
    ASSERT_TRUE(parent.await());
    for (const int seed : {0, 1}) EXPECT_TRUE(has_pattern(tensors[seed], kSize, seed)) << seed;
  });
  tensors.clear();
  exchange_tensors(job.agent);
  child.signal();
  EXPECT_TRUE(child.wait());
}

TEST_P(Forks, TheParentsTensorsOutliveAChildThatOverwritesAndFreesThem) {
  Job job(2, GetParam());
  std::vector<Tensor> tensors{receive(job.agent, 0), allocate(job.agent, 1)};
  Child child([&](Child&) {
    for (const Tensor& tensor : tensors) fill(tensor, 7);
    for (const Tensor& tensor : tensors) EXPECT_TRUE(has_pattern(tensor, kSize, 7));
    tensors.clear();
  });
  EXPECT_TRUE(child.wait());
  exchange_tensors(job.agent);
  for (const int seed : {0, 1}) EXPECT_TRUE(has_pattern(tensors[seed], kSize, seed)) << seed;
}

TEST_P(Forks, AGiftThatAChildMayBeReadingIsCopied) {
  Job job(2, GetParam());
  Tensor gift = allocate(job.agent, 0);
  Child child([&](Child& parent) {
    ASSERT_TRUE(parent.await());
    EXPECT_TRUE(has_pattern(gift, kSize));
  });
  EXPECT_EQ(job.agent.call<Tensor>(1, "increment", give(std::move(gift))).data<float>()[0], 1);
  child.signal();
  EXPECT_TRUE(child.wait());
}

TEST_P(Forks, TrafficOnOtherThreadsGoesOnUnharmed) {
  Job job(2, GetParam());
  std::array<std::jthread, 2> traffic;
  for (std::jthread& thread : traffic) {
    thread = std::jthread([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) EXPECT_NO_THROW(exchange_tensors(job.agent));
    });
  }
  for (int seed = 0; seed < 20; ++seed) {
    const Tensor expected = pattern(kSize, seed);
    Tensor tensor = receive(job.agent, seed);
    Child child([&](Child& parent) {
      ASSERT_TRUE(parent.await());
      EXPECT_EQ(std::memcmp(tensor.data(), expected.data(), expected.nbytes()), 0);
    });
    tensor = {};
    receive(job.agent, 50);
    child.signal();
    ASSERT_TRUE(child.wait());
  }
}

TEST_P(Forks, AChildExitsNormallyAfterItsParentLookedUpAName) {
  Cluster cluster(2, GetParam(), [](Options& options) { options.master_addr = "localhost"; });
  exchange_tensors(cluster[0]);
  EXPECT_TRUE(Child([](Child&) { std::exit(0); }).wait());  // NOLINT(concurrency-mt-unsafe)
  exchange_tensors(cluster[0]);
}

TEST_P(Forks, AChildFormsAGroupOfItsOwn) {
  if (!kChildrenMayStartThreads) GTEST_SKIP() << kWhyNoThreads;
  const auto by_name = [](Options& options) { options.master_addr = "localhost"; };
  Cluster cluster(2, GetParam(), by_name);
  const Tensor inherited = receive(cluster[0], 3);
  Child child([&](Child&) {
    Cluster own(2, GetParam(), by_name);
    exchange_tensors(own[0]);
    EXPECT_TRUE(has_pattern(own[0].call<Tensor>(1, "echo", inherited), kSize, 3));
  });
  EXPECT_TRUE(child.wait());
  exchange_tensors(cluster[0]);
}

constexpr const char* kForked = "cannot be used in a forked child";

TEST_P(Forks, AChildIsToldThatTheAgentIsItsParents) {
  Cluster cluster(2, GetParam());
  Agent& agent = cluster[0];
  const Caller caller = agent.with_options({.timeout = kNoTimeout});
  const std::string name = agent.name();
  Child child([&](Child&) {
    EXPECT_FAILS(UsageError, kForked, agent.call(1, "echo", 1));
    EXPECT_FAILS(UsageError, kForked, agent.call_async(0, "echo", 1));
    EXPECT_FAILS(UsageError, kForked, caller.send(1, "echo", 1));
    EXPECT_FAILS(UsageError, kForked, agent.with_options({}));
    EXPECT_FAILS(UsageError, kForked, agent.serve("new", [] {}));
    EXPECT_FAILS(UsageError, kForked, agent.allocate({kSize}, DType::float32));
    EXPECT_FAILS(UsageError, kForked, agent.rank_of(name));
    EXPECT_FAILS(UsageError, kForked, agent.name_of(1));
    EXPECT_FAILS(UsageError, kForked, agent.stats(1));
    EXPECT_FAILS(UsageError, kForked, agent.shutdown());
    EXPECT_EQ(std::tuple(agent.rank(), agent.world_size(), agent.name()), std::tuple(0, 2, name));
    for (const int rank : {0, 1}) cluster.destroy(rank);
  });
  EXPECT_TRUE(child.wait());
  exchange_tensors(agent);
}

TEST(Fork, AnAgentThatHasNotJoinedIsTheParentsToo) {
  const Port port;
  auto agent = std::make_unique<Agent>(options_for(0, 1, port));
  Child child([&](Child&) {
    EXPECT_FAILS(UsageError, kForked, agent->join());
    agent.reset();
  });
  EXPECT_TRUE(child.wait());
  agent->join();
  agent->shutdown();
}

Future<Int> await_later(Agent& agent) { co_return co_await agent.call_async<Int>(1, "later"); }

TEST_P(Forks, AChildCanNeitherAwaitNorAnswerItsParentsCalls) {
  std::vector<Responder<Int>> responders;
  std::atomic<int> arrivals{0};
  Cluster cluster(2, GetParam());
  const auto later = [&](Responder<Int> responder) {
    responders.push_back(std::move(responder));
    ++arrivals;
  };
  cluster[1].serve("later", later, {.serial = true});
  std::array futures{cluster[0].call_async<Int>(1, "later"),
                     cluster[0].call_async<Int>(1, "later").then([](Int value) { return value; }),
                     await_later(cluster[0])};
  ASSERT_TRUE(eventually([&] { return arrivals == 3; }));
  Future<Int> finished = cluster[0].call_async<Int>(1, "echo", 5);
  finished.wait();
  Child child([&](Child&) {
    for (Future<Int>& future : futures) {
      EXPECT_FAILS(UsageError, kForked, future.ready());
      EXPECT_FAILS(UsageError, kForked, future.get());
      EXPECT_FAILS(UsageError, kForked, future.then([](Int) {}));
      future = {};
    }
    EXPECT_EQ(finished.then([](Int value) { return value + 1; }).get(), 6);
    EXPECT_FAILS(UsageError, kForked, responders[0].reply(1));
    responders.clear();
  });
  EXPECT_TRUE(child.wait());
  for (Responder<Int>& responder : responders) responder.reply(2);
  for (Future<Int>& future : futures) EXPECT_EQ(future.get(), 2);
}

TEST_P(Forks, AChildThatReturnsFromAHandlerEndsWithoutAnswering) {
  Cluster cluster(2, GetParam());
  cluster[1].serve("fork", [] {
    const pid_t child = fork_safely();
    int status = -1;
    if (child == 0) {
      ::alarm(30);
    } else {
      ::waitpid(child, &status, 0);
    }
    return status;
  });
  EXPECT_EQ(cluster[0].call<int>(1, "fork"), 0);
  exchange_tensors(cluster[0]);
}

TEST_P(Forks, AHandlersChildFormsAGroupOfItsOwn) {
  if (!kChildrenMayStartThreads) GTEST_SKIP() << kWhyNoThreads;
  Cluster cluster(2, GetParam());
  cluster[1].serve("fork", [] {
    return static_cast<bool>(Child([](Child&) {
                               Cluster own(2, GetParam());
                               exchange_tensors(own[0]);
                             }).wait());
  });
  EXPECT_TRUE(cluster[0].call<bool>(1, "fork"));
}

}  // namespace
}  // namespace tensorcall::test
