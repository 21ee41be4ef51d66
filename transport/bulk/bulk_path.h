// A bulk path is a way for some frames to travel beside a connection, its wire: in shared slabs, over TCP
// lanes, through a pipe of TensorPipe's, or between GPUs. It lies on top of the wire and is a Connection
// itself, so one path can be the wire of another. The two ends of a path talk in notes, which travel on the
// wire.
#pragma once

#include <memory>

#include <tensorcall/transport.h>

#include "transport/bulk/wire.h"

namespace tensorcall::transport {

// A path defines `send`, `flush`, `receive` and `arm`, in which it passes on to the wire what is not its own.
// The rest goes to the wire unless the path says otherwise.
class BulkPath : public Connection {
 public:
  // For a note that was read before the path was open. It is then the path's to deliver what the note brings.
  virtual void on_note(Frame /*note*/, const Intake& /*intake*/) {}

  void detach(std::uint64_t ticket) final {
    while (!detach_some(ticket)) {
    }
  }
  bool detach_some(std::uint64_t ticket) final {
    return holds(ticket) ? detach_held(ticket) : wire_->detach_some(ticket);
  }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) final {
    return holds(ticket) ? cancel_held(ticket, finished) : wire_->cancel(ticket, finished);
  }

  Wakeup disarm() override { return wire_->disarm(); }
  WakeWord wake_word() final { return wire_->wake_word(); }
  void on_ready() override { wire_->on_ready(); }
  void trim() override { wire_->trim(); }
  void on_trusted() noexcept override { wire_->on_trusted(); }
  void halt() noexcept override { wire_->halt(); }
  Allocator send_allocator() override { return wire_->send_allocator(); }

  Traffic traffic() const final {
    const Traffic on_wire = wire_->traffic();
    const Traffic beside = own_traffic();
    return {on_wire.sent + beside.sent, on_wire.received + beside.received};
  }
  std::vector<std::string> lanes() const override { return wire_->lanes(); }
  std::string local_host() const final { return wire_->local_host(); }
  std::string remote_host() const final { return wire_->remote_host(); }

 protected:
  // The tickets of its notes count up from `first_ticket`. Those of calls and replies count from 0 and from
  // 2^63.
  explicit BulkPath(std::unique_ptr<Connection> wire, std::uint64_t first_ticket = 0) noexcept
      : wire_(std::move(wire), first_ticket) {}

  // Whether the frame is with the path, and not with its wire.
  virtual bool holds(std::uint64_t ticket) const = 0;
  // `detach_some` and `cancel`, for such a frame.
  virtual bool detach_held(std::uint64_t ticket) = 0;
  virtual bool cancel_held(std::uint64_t ticket, std::vector<Frame>& finished) = 0;
  // What has not gone over the wire.
  virtual Traffic own_traffic() const { return {}; }

  Wire wire_;
};

}  // namespace tensorcall::transport
