#include "transport/bulk/wire.h"

namespace tensorcall::transport {

std::uint64_t Wire::post(Frame note, std::function<void()> on_written) {
  const std::uint64_t ticket = note.ticket = ++last_ticket_;
  if (!connection_->send(note, false)) {
    held_.emplace(ticket, std::move(on_written));
  } else if (on_written) {
    on_written();
  }
  return ticket;
}

bool Wire::cancel(std::uint64_t ticket) {
  std::vector<Frame> dropped;
  return connection_->cancel(ticket, dropped) && held_.erase(ticket) != 0;
}

// A note's buffers are the library's own, or the frame that it stands for has them too. So dropping it here
// runs no deleter of a user's.
bool Wire::flush_with_notes(std::vector<Frame>& finished) {
  std::vector<Frame> written;
  const bool moved = connection_->flush(written);
  for (Frame& frame : written) {
    const auto note = held_.extract(frame.ticket);
    if (!note) {
      finished.push_back(std::move(frame));
    } else if (note.mapped()) {
      note.mapped()();
    }
  }
  return moved;
}

}  // namespace tensorcall::transport
