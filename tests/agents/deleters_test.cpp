// A deleter runs wherever the last use of its memory ends, which may be on the thread that polls.

#include <future>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Deleters = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Deleters);

TEST_P(Deleters, ABlockingCallFromOneEndsByItsTimeout) {
  constexpr Int kFloats = 4 * kLarge;
  Gate gate;
  std::promise<bool> timed_out;
  Cluster group(2, GetParam());
  group[1].serve("block", [&] { gate.pass(); });
  group[0].call(1, "echo", 0);
  const Caller hasty = group[0].with_options({.timeout = kBrief});
  const auto deleter = [&](const std::vector<float>* memory) {
    delete memory;
    timed_out.set_value(fails(typeid(TimeoutError), "timed out", [&] { hasty.call(1, "block"); }));
  };
  std::shared_ptr<const std::vector<float>> owner(new std::vector<float>(kFloats), deleter);
  const float* const data = owner->data();
  Tensor argument = share(
      Tensor(Buffer::adopt(data, kFloats * sizeof(float), std::move(owner)), DType::float32, {kFloats}));
  // What is shared is not copied first, and this is too large to be written at once. So the agent's own
  // thread writes the rest, and then drops it.
  const Future<> echo = group[0].call_async(1, "echo", std::move(argument));

  std::future<bool> outcome = timed_out.get_future();
  const bool has_ended = outcome.wait_for(kWaitLimit / 2) == std::future_status::ready;
  gate.open();
  EXPECT_TRUE(has_ended && outcome.get());
  if (!has_ended) group.destroy(0);
}

// The call back leaves a worker spinning on the link, and it is that worker which then reads the reply.
TEST_P(Deleters, ThatOfADroppedFuturesTargetMayBlockWhileItsAgentServes) {
  Gate reply;
  Gate deleting;
  std::promise<void> has_begun;
  const std::future<void> beginning = has_begun.get_future();
  Cluster group(2, GetParam(), [](Options& options) { options.spin = 5ms; });
  group[1].serve("later", [&] {
    reply.pass();
    group[1].call(0, "echo", 0);
    return pattern(1);
  });
  std::shared_ptr<float> owner(new float, [&](const float* memory) {
    delete memory;
    has_begun.set_value();
    deleting.pass();
  });
  float* const data = owner.get();
  Value target = Tensor(Buffer::adopt(data, sizeof(float), std::move(owner)), DType::float32, {1});
  group[0].with_options({.into = std::move(target)}).call_async(1, "later");
  reply.open();
  beginning.wait();
  EXPECT_NO_THROW(group[1].with_options({.timeout = kWaitLimit / 2}).call(0, "echo", 0));
  deleting.open();
}

}  // namespace
}  // namespace tensorcall::test
