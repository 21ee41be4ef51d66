#include "transport/bulk/bulk_routes.h"

namespace tensorcall::transport {

Connection::Step BulkRoutes::on_note(std::unique_ptr<Connection>& connection, Frame& frame,
                                     const Intake& intake) {
  for (std::size_t i = 0; i != closed_.size(); ++i) {
    if (!closed_[i].is_note(frame)) continue;
    open(connection, i + 1).on_note(std::exchange(frame, {}), intake);
    return Connection::Step::progress;
  }
  return Connection::Step::frame;
}

// Opens the lowest `count` routes, since none can be put under a path later.
BulkPath& BulkRoutes::open(std::unique_ptr<Connection>& connection, std::size_t count) noexcept {
  for (; count != 0; --count) {
    connection = closed_.front().open(std::move(connection));
    closed_.erase(closed_.begin());
  }
  return static_cast<BulkPath&>(*connection);
}

}  // namespace tensorcall::transport
