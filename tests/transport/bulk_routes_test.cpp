// When bulk paths are opened on a connection, and in which order.
#include "transport/bulk/bulk_routes.h"

#include <gmock/gmock.h>

#include "tests/transport/conformance.h"
#include "transport/self/self_connection.h"

namespace tensorcall::conformance {
namespace {

using testing::ElementsAre;

// It notes what happens to it, and carries nothing.
class NotingPath final : public transport::BulkPath {
 public:
  NotingPath(std::unique_ptr<Connection> wire, std::string name, std::vector<std::string>& events)
      : BulkPath(std::move(wire)), name_(std::move(name)), events_(events) {
    events_.push_back("open " + name_);
  }

  bool send(Frame& frame, bool more) override {
    events_.push_back("send " + name_);
    return wire_->send(frame, more);
  }
  bool flush(std::vector<Frame>& finished) override { return wire_.flush(finished); }
  Step receive(Frame& frame, const Intake& intake) override { return wire_->receive(frame, intake); }
  Wakeup arm(const Waker& waker) override { return wire_->arm(waker); }
  void on_note(Frame /*note*/, const Intake& /*intake*/) override { events_.push_back("note " + name_); }

 private:
  bool holds(std::uint64_t /*ticket*/) const override { return false; }
  bool detach_held(std::uint64_t /*ticket*/) override { return true; }
  bool cancel_held(std::uint64_t /*ticket*/, std::vector<Frame>& /*finished*/) override { return false; }

  const std::string name_;
  std::vector<std::string>& events_;
};

class BulkRoutesTest : public testing::Test {
 protected:
  BulkRoutesTest() {
    add<100, 0xfe>("lower");
    add<200, 0xff>("upper");
  }

  template <std::size_t kSize, int kMark>
  void add(const std::string& name) {
    routes.add({[](const Frame& frame) noexcept { return frame.parts[0].buffer.size() == kSize; },
                [](const Frame& frame) noexcept { return frame.head[0] == std::byte{kMark}; },
                [this, name](std::unique_ptr<Connection> wire) {
                  return std::make_unique<NotingPath>(std::move(wire), name, events);
                }});
  }

  Connection::Step pass(int first_byte, const std::vector<std::size_t>& sizes = {}) {
    Frame frame = frame_of(8, sizes);
    frame.head[0] = static_cast<std::byte>(first_byte);
    routes.send(connection, frame, false);
    frame = {};
    return routes.receive(connection, frame, {});
  }

  core::BufferPool pool;
  std::vector<std::string> events;
  std::unique_ptr<Connection> connection = std::make_unique<transport::SelfConnection>(pool);
  transport::BulkRoutes routes;
};

TEST_F(BulkRoutesTest, AConnectionStaysBareWhileNoFrameNeedsAPath) {
  const Connection* const bare = connection.get();
  EXPECT_EQ(pass(5), Connection::Step::frame);
  EXPECT_EQ(pass(5, {kMiB}), Connection::Step::frame);
  EXPECT_EQ(pass(0x90), Connection::Step::frame);
  EXPECT_EQ(connection.get(), bare);
}

TEST_F(BulkRoutesTest, AFrameOpensItsPathAndThoseUnderIt) {
  pass(5, {200});
  EXPECT_THAT(events, ElementsAre("open lower", "open upper", "send upper", "send lower"));
}

TEST_F(BulkRoutesTest, ANoteOpensItsPathAndIsNotDelivered) {
  EXPECT_EQ(pass(0xfe), Connection::Step::progress);
  EXPECT_EQ(pass(0xff), Connection::Step::progress);
  EXPECT_THAT(events, ElementsAre("open lower", "note lower", "send lower", "open upper", "note upper"));
}

}  // namespace
}  // namespace tensorcall::conformance
