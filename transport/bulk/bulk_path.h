// A way for some of a connection's frames to travel beside it. The two ends of a path talk in notes, which
// are frames of the connection itself. Calls never overlap, and keep to Connection's contract.
#pragma once

#include <functional>
#include <memory>

#include <tensorcall/transport.h>

#include "transport/bulk/wire.h"

namespace tensorcall::transport {

class BulkPath {
 public:
  virtual ~BulkPath() = default;

  // Gets the frames that its route `takes`.
  virtual bool send(Frame& frame, bool more) = 0;
  // These two and `arm` stand in for the wire's, which they call. `read` returns notes too.
  virtual bool flush(std::vector<Frame>& finished) = 0;
  virtual Connection::Step read(Frame& frame, const Intake& intake) = 0;
  virtual void on_note(Frame note, const Intake& intake) = 0;
  // Returns whether a frame has become whole, and has filled `frame`.
  virtual bool take_arrived(Frame& frame) = 0;

  virtual bool holds(std::uint64_t ticket) const = 0;
  // For a ticket that it `holds`.
  virtual bool detach_some(std::uint64_t ticket) = 0;
  virtual bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) = 0;

  virtual Connection::Wakeup arm(const Connection::Waker& waker) = 0;
  virtual void halt() noexcept = 0;
  virtual void trim() {}
  // Beyond the wire's own.
  virtual Connection::Traffic traffic() const { return {}; }
  virtual std::vector<std::string> lanes() const { return {}; }
};

// What concerns a path, which is opened for the first such frame.
struct BulkRoute {
  bool (*takes)(const Frame& frame) noexcept;
  bool (*is_note)(const Frame& frame) noexcept;
  // Its notes count up from here. The tickets of calls and replies count from 0 and from 2^63.
  std::uint64_t first_ticket;
  std::function<std::unique_ptr<BulkPath>(Wire&)> open;
};

// Other frames pass straight through. One such connection may lie on another, whose path then carries its
// notes.
std::unique_ptr<Connection> with_bulk_path(std::unique_ptr<Connection> connection, BulkRoute route);

}  // namespace tensorcall::transport
