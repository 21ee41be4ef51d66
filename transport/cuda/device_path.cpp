#include "transport/cuda/device_path.h"

#include "core/device/device_parts.h"
#include "transport/cuda/protocol/receiver.h"
#include "transport/cuda/protocol/sender.h"

namespace tensorcall::transport::cuda {
namespace {

class DevicePath final : public BulkPath {
 public:
  DevicePath(Wire& wire, const std::shared_ptr<const PeerConfig>& config)
      : wire_(wire), sender_(wire, inbox_, *config), receiver_(wire, inbox_, config) {}
  ~DevicePath() override { inbox_->close(); }

  bool send(Frame& frame, bool /*more*/) override {
    sender_.send(frame);
    return false;
  }
  bool flush(std::vector<Frame>& finished) override {
    inbox_->run_posted();
    receiver_.flush();
    const bool moved = wire_.flush(finished);
    return sender_.flush(finished) || moved;
  }

  Connection::Step read(Frame& frame, const Intake& intake) override { return receiver_.read(frame, intake); }
  void on_note(Frame note, const Intake& intake) override {
    NoteReader reader(note);
    reader.type() >= NoteType::door ? sender_.on_note(reader) : receiver_.on_note(std::move(note), intake);
  }
  bool take_arrived(Frame& frame) override {
    if (!receiver_.has_frame()) return false;
    frame = receiver_.take_frame();
    return true;
  }

  bool holds(std::uint64_t ticket) const override { return sender_.holds(ticket); }
  bool detach_some(std::uint64_t ticket) override {
    sender_.detach(ticket);
    return true;
  }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return sender_.cancel(ticket, finished);
  }

  Connection::Wakeup arm(const Connection::Waker& waker) override {
    Connection::Wakeup wakeup = wire_->arm(waker);
    wakeup.now |= inbox_->arm(waker) || receiver_.has_frame();
    wakeup.now |= sender_.arm(waker);
    return wakeup;
  }
  void halt() noexcept override { sender_.halt(); }

 private:
  Wire& wire_;
  const std::shared_ptr<TaskInbox> inbox_ = std::make_shared<TaskInbox>();
  Sender sender_;
  Receiver receiver_;
};

}  // namespace

BulkRoute device_route(std::shared_ptr<const PeerConfig> config) {
  return {core::has_device_parts, is_note, std::uint64_t{1} << 62,
          [config = std::move(config)](Wire& wire) { return std::make_unique<DevicePath>(wire, config); }};
}

}  // namespace tensorcall::transport::cuda
