// A link over a connection whose frames the test delivers.

#include <deque>
#include <thread>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "rpc/engine.h"
#include "serde/codec.h"

namespace tensorcall::rpc {
namespace {

// Receives what it has sent, the last first.
class Backwards : public Connection {
 public:
  bool send(Frame& frame, bool /*more*/) override {
    Frame& copy = frames_.emplace_back(frame);
    for (Frame::Part& part : copy.parts) part.buffer = Buffer::copy_of(part.buffer.bytes());
    return true;
  }
  bool flush(std::vector<Frame>& /*finished*/) override { return false; }
  Step receive(Frame& frame, const Intake& /*intake*/) override {
    if (frames_.empty()) return Step::idle;
    frame = std::move(frames_.back());
    frames_.pop_back();
    return Step::frame;
  }
  void detach(std::uint64_t /*ticket*/) override {}
  Wakeup arm(const Waker& /*waker*/) override { return {}; }
  Traffic traffic() const override { return {}; }

 private:
  std::deque<Frame> frames_;
};

// Turns each request into its own reply.
class Replying final : public Backwards {
 public:
  bool send(Frame& frame, bool more) override {
    auto& kind = frame.head[offsetof(serde::Preamble, kind)];
    if (static_cast<serde::Kind>(kind) != serde::Kind::request) return true;
    kind = static_cast<std::byte>(serde::Kind::reply);
    return Backwards::send(frame, more);
  }
};

// Replies to a request that it still holds, and takes many steps to let go of that.
class ReplyingEarly final : public Backwards {
 public:
  static constexpr int kSteps = 50;

  ReplyingEarly(std::atomic<int>& steps, std::atomic<int>& most_at_once)
      : steps_(steps), most_at_once_(most_at_once) {}

  bool send(Frame& frame, bool more) override {
    frame.head[offsetof(serde::Preamble, kind)] = static_cast<std::byte>(serde::Kind::reply);
    return frame.ticket == 0 || !Backwards::send(frame, more);
  }
  void detach(std::uint64_t ticket) override {
    while (!detach_some(ticket)) {
    }
  }
  bool detach_some(std::uint64_t /*ticket*/) override {
    most_at_once_ = std::max(most_at_once_.load(), ++under_this_lock_);
    return ++steps_ >= kSteps;
  }
  // The link does this whenever it lets go of its lock.
  Wakeup arm(const Waker& /*waker*/) override {
    under_this_lock_ = 0;
    return {};
  }

 private:
  std::atomic<int>& steps_;
  std::atomic<int>& most_at_once_;
  int under_this_lock_ = 0;
};

// Has one call in flight, whose request the connection holds.
class HeldRequest : public testing::Test {
 protected:
  void start(Duration timeout = kNoTimeout) {
    link->attach(std::make_unique<ReplyingEarly>(steps, most_at_once), {});
    call->timeout = timeout;
    serde::encode(std::array{Value(7)}, {}, call->preamble, call->frame);
    link->outgoing().call_async(*call);
  }
  void expect_end_after_steps() {
    EXPECT_TRUE(call->sleep(std::chrono::seconds(60)));
    EXPECT_GE(steps, ReplyingEarly::kSteps);
    EXPECT_EQ(most_at_once, 1);
  }
  void TearDown() override {
    engine->close("the test is over");
    engine->stop();
  }

  std::atomic<int> steps = 0;
  std::atomic<int> most_at_once = 0;
  const std::shared_ptr<Engine> engine = std::make_shared<Engine>(Options(), [](Frame&, core::Staging) {});
  const std::shared_ptr<Link> link = engine->add_link("itself", 0, {});
  const detail::Ref<Call> call = detail::make_ref<Call>(link, "echo");
};

TEST_F(HeldRequest, IsCopiedInStepsBeforeAnEarlyReplyEndsItsCall) {
  start();
  link->locked([&] { link->pump(); });
  expect_end_after_steps();
  EXPECT_EQ(call->take(), Value(7));
}

TEST_F(HeldRequest, IsCopiedInStepsBeforeItsCallTimesOut) {
  start(std::chrono::microseconds(1));
  std::this_thread::sleep_for(call->timeout);
  link->outgoing().expire(core::Clock::now());
  expect_end_after_steps();
  EXPECT_THROW(call->take(), TimeoutError);
}

TEST_F(HeldRequest, IsCopiedInStepsBeforeItsCallIsCancelled) {
  start();
  EXPECT_TRUE(call->cancel());
  expect_end_after_steps();
  EXPECT_THROW(call->take(), CancelledError);
}

TEST_F(HeldRequest, KeepsItsEarlyReplyIfTheLinkClosesFirst) {
  start();
  link->locked([&] {
    link->pump();
    link->shut("the peer has left");
  });
  ASSERT_TRUE(call->ready());
  EXPECT_EQ(call->take(), Value(7));
}

TEST(Links, TakeControlMessagesInTheOrderOfSending) {
  std::vector<std::string> messages;
  const auto engine = std::make_shared<Engine>(Options(), [](Frame&, core::Staging) {});
  const auto link = engine->add_link("itself", 0, {.on_message = [&](Link&, std::string message) {
                                       messages.push_back(std::move(message));
                                     }});
  link->attach(std::make_unique<Backwards>(), {});
  for (const char* message : {"roster", "news", "more news"}) link->send_control(message);
  // The second beat finds that nothing has come, and looks.
  for (int i = 0; i < 2; ++i) link->liveness().beat({}, kNoTimeout);
  EXPECT_THAT(messages, testing::ElementsAre("roster", "news", "more news"));
  engine->close("the test is over");
}

// The engine is not started, so no timer ends the call first.
TEST(Links, TakeAReplyAsAResultOnlyUntilTheDeadline) {
  for (const Duration timeout : {Duration(std::chrono::milliseconds(1)), Duration(std::chrono::hours(1))}) {
    const auto engine = std::make_shared<Engine>(Options(), [](Frame&, core::Staging) {});
    const auto link = engine->add_link("itself", 0, {});
    link->attach(std::make_unique<Replying>(), {});
    const auto call = detail::make_ref<Call>(link, "echo");
    call->timeout = timeout;
    serde::encode(std::array{Value(7)}, {}, call->preamble, call->frame);
    link->outgoing().call_async(*call);
    while (timeout < std::chrono::seconds(1) && core::coarse_now() < call->deadline)
      std::this_thread::sleep_for(timeout);
    for (int i = 0; i < 2; ++i) link->liveness().beat({}, kNoTimeout);
    ASSERT_TRUE(call->ready());
    if (timeout > std::chrono::seconds(1)) {
      EXPECT_EQ(call->take(), Value(7));
    } else {
      EXPECT_THROW(call->take(), TimeoutError);
    }
    engine->close("the test is over");
  }
}

}  // namespace
}  // namespace tensorcall::rpc
