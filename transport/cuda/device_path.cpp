#include "transport/cuda/device_path.h"

#include "core/device/device_parts.h"
#include "transport/cuda/protocol/receiver.h"
#include "transport/cuda/protocol/sender.h"

namespace tensorcall::transport::cuda {
namespace {

class DevicePath final : public BulkPath {
 public:
  DevicePath(std::unique_ptr<Connection> wire, std::shared_ptr<const PeerConfig> config)
      : BulkPath(std::move(wire), std::uint64_t{1} << 62), config_(std::move(config)) {}
  ~DevicePath() override {
    wire_.close();
    inbox_->close();
  }

  bool send(Frame& frame, bool more) override {
    if (!core::has_device_parts(frame)) return wire_->send(frame, more);
    sender_.send(frame);
    return false;
  }
  bool flush(std::vector<Frame>& finished) override {
    inbox_->run_posted();
    receiver_.flush();
    const bool moved = wire_.flush(finished);
    return sender_.flush(finished) || moved;
  }

  Step receive(Frame& frame, const Intake& intake) override {
    if (!receiver_.has_frame()) {
      if (const Step step = receiver_.read(frame, intake); step != Step::frame || !is_note(frame))
        return step;
      on_note(std::exchange(frame, {}), intake);
      if (!receiver_.has_frame()) return Step::progress;
    }
    frame = receiver_.take_frame();
    return Step::frame;
  }
  void on_note(Frame note, const Intake& intake) override {
    NoteReader reader(note);
    reader.type() >= NoteType::door ? sender_.on_note(reader) : receiver_.on_note(std::move(note), intake);
  }

  Wakeup arm(const Waker& waker) override {
    Wakeup wakeup = wire_->arm(waker);
    wakeup.now |= inbox_->arm(waker) || receiver_.has_frame();
    wakeup.now |= sender_.arm(waker);
    return wakeup;
  }
  void halt() noexcept override {
    sender_.halt();
    wire_->halt();
  }

 private:
  bool holds(std::uint64_t ticket) const override { return sender_.holds(ticket); }
  bool detach_held(std::uint64_t ticket) override { return sender_.detach_some(ticket); }
  bool cancel_held(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return sender_.cancel(ticket, finished);
  }

  const std::shared_ptr<const PeerConfig> config_;
  const std::shared_ptr<TaskInbox> inbox_ = std::make_shared<TaskInbox>();
  Sender sender_{wire_, inbox_, *config_};
  Receiver receiver_{wire_, inbox_, config_};
};

}  // namespace

BulkRoute device_route(std::shared_ptr<const PeerConfig> config) {
  return {core::has_device_parts, is_note, [config = std::move(config)](std::unique_ptr<Connection> wire) {
            return std::make_unique<DevicePath>(std::move(wire), config);
          }};
}

}  // namespace tensorcall::transport::cuda
