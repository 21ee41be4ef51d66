// A transport from outside the library carries real calls.
#include <future>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include <tensorcall/tensorcall.h>

#include "tests/transport/memory_transport.h"

namespace tensorcall {
namespace {

TEST(CustomTransport, CarriesCallsBothWaysBetweenAgents) {
  std::random_device random;
  // The token and the job keep this group apart from any other that picked the same port.
  const Options shared{.world_size = 2,
                       .master_port = static_cast<int>(20000 + random() % 8000),
                       .job_id = std::to_string(random()),
                       .token = "custom transport test",
                       .transports = {"memory", "tcp"},
                       .custom_transports = {std::make_shared<conformance::MemoryTransport>()},
                       .join_timeout = std::chrono::seconds(60)};
  const auto run = [&](int rank) {
    Options options = shared;
    options.rank = rank;
    ProcessGroupAgent agent(options);
    agent.serve("echo", [](Tensor tensor) { return tensor; });
    agent.join();
    std::vector<float> data(100'000);
    std::iota(data.begin(), data.end(), static_cast<float>(rank));
    for (const std::int64_t size : {1, 100'000, 7}) {
      auto back = agent.call<Tensor>(1 - rank, "echo", Tensor::view(data.data(), {size}));
      EXPECT_TRUE(back.numel() == size && std::equal(data.data(), data.data() + size, back.data<float>()));
    }
    agent.shutdown();
    EXPECT_EQ(agent.stats(1 - rank).transport, "memory");
    EXPECT_GT(agent.stats(1 - rank).sent.wire_bytes, sizeof(float) * data.size());
  };
  auto other = std::async(std::launch::async, run, 1);
  run(0);
  other.get();
}

}  // namespace
}  // namespace tensorcall
