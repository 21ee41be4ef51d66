// A link over a connection whose frames the test delivers.

#include <deque>

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "rpc/engine.h"

namespace tensorcall::rpc {
namespace {

// Receives what it has sent, the last first.
class Backwards final : public Connection {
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

}  // namespace
}  // namespace tensorcall::rpc
