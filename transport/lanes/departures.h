// The frames that are leaving in stripes. A stripe is a stretch of all of a frame's buffers, laid end to end,
// and goes to whichever lane has room first. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/lanes/message.h"

namespace tensorcall::transport::lanes {

struct Stripe {
  Message message;
  // It has a buffer for each of the frame's that it touches.
  Frame bytes;
};

class Departures {
 public:
  // For the connection, whose calls do not overlap. It keeps the frame until its id comes from
  // `take_written`, or until `drop` has returned some bytes.

  void add(std::uint64_t id, const Frame& frame);
  // The peer will know of it, so its stripes may go.
  void release(std::uint64_t id);
  // A step of copying what no stripe has taken. Returns whether later stripes leave the frame's memory alone.
  bool copy_some(std::uint64_t id);
  // Returns how many bytes will never be sent, which is all before `release`. If it is none, the frame goes
  // on.
  std::uint64_t drop(std::uint64_t id);
  std::vector<std::uint64_t> take_written();

  // For whoever sends.

  bool has_stripe();
  std::optional<Stripe> take_stripe();
  // Returns whether that was the frame's last.
  bool on_written(const Message& stripe);

 private:
  struct Piece {
    std::uint64_t end;
    std::span<const std::byte> bytes;
    bool continues;
  };

  struct Departure {
    std::uint64_t unsent() const noexcept { return is_released ? size - taken : 0; }
    template <class Visit>
    void for_each_piece(std::uint64_t offset, std::uint64_t end, Visit visit) const;

    std::vector<Piece> pieces;
    std::uint64_t size = 0;
    std::uint64_t taken = 0;
    std::uint64_t written = 0;
    // Stands in for the frame's end, and is filled backwards.
    Buffer copy;
    std::uint64_t copied = 0;
    bool is_released = false;
  };

  using Table = std::map<std::uint64_t, Departure>;

  Table::iterator next();

  std::mutex mutex_;
  Table departures_;
  std::vector<std::uint64_t> written_;
  bool favours_oldest_ = false;
};

}  // namespace tensorcall::transport::lanes
