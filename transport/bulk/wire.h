// The connection under a bulk path, which its notes share with other frames. Calls must not overlap.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <tensorcall/transport.h>

#include "transport/bulk/device_carrier.h"

namespace tensorcall::transport {

class Wire {
 public:
  Wire(std::unique_ptr<Connection> connection, std::uint64_t first_ticket) noexcept
      : connection_(std::move(connection)), last_ticket_(first_ticket) {}

  Connection* operator->() const noexcept { return connection_.get(); }
  Connection& operator*() const noexcept { return *connection_; }
  // For the destructor of a path whose notes refer to memory of its own. Nothing may be called afterwards.
  void close() noexcept {
    held_.clear();
    connection_.reset();
  }
  // Null unless the connection is one.
  DeviceCarrier* device_carrier() const noexcept { return dynamic_cast<DeviceCarrier*>(connection_.get()); }

  // Calls `on_written`, now or from `flush`, once the note's memory is no longer needed. Returns its ticket.
  std::uint64_t post(Frame note, std::function<void()> on_written = {});
  // Connection::cancel, for a note. If it is dropped, its `on_written` is never called.
  bool cancel(std::uint64_t ticket);
  // Connection::flush, without the notes.
  bool flush(std::vector<Frame>& finished) {
    return held_.empty() ? connection_->flush(finished) : flush_with_notes(finished);
  }

 private:
  bool flush_with_notes(std::vector<Frame>& finished);

  std::unique_ptr<Connection> connection_;
  std::map<std::uint64_t, std::function<void()>> held_;
  std::uint64_t last_ticket_;
};

}  // namespace tensorcall::transport
