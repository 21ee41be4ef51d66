// Puts the peer's records and pieces together into frames. Calls must not overlap.
#pragma once

#include <deque>
#include <map>
#include <span>

#include <tensorcall/transport.h>

#include "transport/ucx/worker.h"

namespace tensorcall::transport::ucx {

class Inbox {
 public:
  // Takes a record or a piece, in any order. One that it has had before is dropped.
  void add(Arrival arrival);
  // Works through what was added, as far as the next frame. Returns whether it has filled `frame`.
  bool take(Frame& frame, const Intake& intake);
  // Notes the pieces that have landed. Returns the error of one that cannot.
  ucs_status_t check_pieces();
  // Before the worker is destroyed. The peer sends these pieces again.
  void forget_pieces() noexcept { pieces_.clear(); }

  // Whether `take` has something to do.
  bool has_work() const noexcept;
  bool awaits_pieces() const noexcept { return !open_.empty(); }
  // What the peer may let go of.
  std::uint64_t records() const noexcept { return next_record_ + records_.size(); }
  std::uint64_t piece_bytes() const noexcept { return landed_; }
  std::uint64_t bytes_received() const noexcept { return record_bytes_ + landed_; }

 private:
  struct Open {
    Frame frame;
    // The offset past its last piece.
    std::uint64_t end = 0;
    bool is_aborted = false;
  };

  struct Piece {
    Arrival arrival;
    bool is_started = false;

    std::size_t size() const noexcept {
      return arrival.rendezvous ? arrival.rendezvous->size() : arrival.packet.payload.size();
    }
  };

  void read_frame(const Packet& record, Frame& frame, const Intake& intake);
  void abort(const Packet& record);
  void start(std::uint64_t offset, Piece& piece);

  // Those from `next_record_` on, and those beyond a gap.
  std::deque<Packet> records_;
  std::map<std::uint64_t, Packet> early_records_;
  std::uint64_t next_record_ = 0;
  std::uint64_t record_bytes_ = 0;

  std::deque<Open> open_;
  // Both by offset. The destinations are the open frames' buffers, and end at `expected_`.
  std::map<std::uint64_t, std::span<std::byte>> destinations_;
  std::map<std::uint64_t, Piece> pieces_;
  std::uint64_t expected_ = 0;
  std::uint64_t landed_ = 0;
};

}  // namespace tensorcall::transport::ucx
