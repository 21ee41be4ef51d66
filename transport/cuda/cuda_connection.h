// Lets any connection carry frames with device buffers. Other frames pass straight through, and until the
// first device buffer comes by, neither end does anything else.
#pragma once

#include <memory>

#include "transport/cuda/protocol/receiver.h"
#include "transport/cuda/protocol/sender.h"

namespace tensorcall::transport::cuda {

// A frame's head must not start with kNoteMark, and its device buffers must be staged.
class CudaConnection final : public Connection {
 public:
  CudaConnection(std::unique_ptr<Connection> connection, std::shared_ptr<const PeerConfig> config) noexcept
      : config_(std::move(config)), wire_(std::move(connection)) {}
  ~CudaConnection() override;

  bool send(Frame& frame, bool more) override;
  bool flush(std::vector<Frame>& finished) override;
  Step receive(Frame& frame, const Intake& intake) override;
  void detach(std::uint64_t ticket) override;
  bool detach_some(std::uint64_t ticket) override;
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override;
  Wakeup arm(const Waker& waker) override;
  Wakeup disarm() override { return wire_->disarm(); }
  WakeWord wake_word() override { return wire_->wake_word(); }
  void on_ready() override { wire_->on_ready(); }
  void trim() override { wire_->trim(); }
  void halt() noexcept override;
  Allocator send_allocator() override { return wire_->send_allocator(); }
  Traffic traffic() const override { return wire_->traffic(); }
  std::vector<std::string> lanes() const override { return wire_->lanes(); }
  std::string local_host() const override { return wire_->local_host(); }
  std::string remote_host() const override { return wire_->remote_host(); }

 private:
  struct Halves {
    Halves(Wire& wire, const std::shared_ptr<const PeerConfig>& config)
        : sender(wire, inbox, *config), receiver(wire, inbox, config) {}

    const std::shared_ptr<TaskInbox> inbox = std::make_shared<TaskInbox>();
    Sender sender;
    Receiver receiver;
  };

  Halves& halves();
  Step on_note(Frame& frame, const Intake& intake);

  const std::shared_ptr<const PeerConfig> config_;
  // Outlives the wire, whose notes may refer to the memory of the frames here.
  std::unique_ptr<Halves> halves_;
  Wire wire_;
};

}  // namespace tensorcall::transport::cuda
