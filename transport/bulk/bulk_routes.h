// The bulk paths that a connection could have, and has not needed yet. A connection stays bare until it meets
// a frame or a note that is for one of them. Calls must not overlap.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "transport/bulk/bulk_path.h"

namespace tensorcall::transport {

struct BulkRoute {
  // Gets only frames that have parts.
  bool (*takes)(const Frame& frame) noexcept;
  // Gets only frames for which `may_be_note` holds.
  bool (*is_note)(const Frame& frame) noexcept;
  // Gets the wire. It must not throw, since the wire would be lost.
  std::function<std::unique_ptr<BulkPath>(std::unique_ptr<Connection>)> open;
};

// A message starts with its wire version, and the note of a route with a byte that has its top bit set.
inline bool may_be_note(const Frame& frame) noexcept {
  return !frame.head.empty() && frame.head[0] >= std::byte{0x80};
}

class BulkRoutes {
 public:
  // The new route lies on top of the earlier ones, which may carry its notes.
  void add(BulkRoute route) { closed_.push_back(std::move(route)); }

  // These two are Connection's. They replace `connection` with the paths that they open on it.
  bool send(std::unique_ptr<Connection>& connection, Frame& frame, bool more) {
    if (!frame.parts.empty()) open_for(connection, frame);
    return connection->send(frame, more);
  }
  Connection::Step receive(std::unique_ptr<Connection>& connection, Frame& frame, const Intake& intake) {
    const Connection::Step step = connection->receive(frame, intake);
    return step == Connection::Step::frame && may_be_note(frame) ? on_note(connection, frame, intake) : step;
  }

 private:
  void open_for(std::unique_ptr<Connection>& connection, const Frame& frame) {
    for (std::size_t count = closed_.size(); count != 0; --count) {
      if (closed_[count - 1].takes(frame)) return void(open(connection, count));
    }
  }
  [[gnu::cold]] Connection::Step on_note(std::unique_ptr<Connection>& connection, Frame& frame,
                                         const Intake& intake);
  [[gnu::cold]] BulkPath& open(std::unique_ptr<Connection>& connection, std::size_t count) noexcept;

  // The lowest comes first.
  std::vector<BulkRoute> closed_;
};

}  // namespace tensorcall::transport
