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
  EXPECT_FAILS(PeerLostError, "rank 0", agent.shutdown(kPatience));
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
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer cannot start a thread in the child of a process that has several";
#endif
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

}  // namespace
}  // namespace tensorcall::test
