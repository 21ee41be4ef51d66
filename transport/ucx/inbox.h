// Puts the peer's records and pieces together into frames. Calls must not overlap.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include <tensorcall/transport.h>

#include "transport/bulk/device_carrier.h"
#include "transport/ucx/worker.h"

namespace tensorcall::transport::ucx {

class Inbox {
 public:
  // `place` must outlive it, and may be null.
  explicit Inbox(const DeviceCarrier::Place& place) noexcept : place_(place) {}

  // Whether the worker may write GPU memory. Buffers that have their place there already get it by a copy.
  void allow_gpu(bool is_allowed) noexcept { is_gpu_allowed_ = is_allowed; }
  // Takes a record or a piece, in any order. One that it has had before is dropped.
  void add(Arrival arrival);
  // Works through what was added, as far as the next frame. Returns whether it has filled `frame`.
  bool take(Frame& frame, const Intake& intake);
  // Notes the pieces that have landed. Returns the error of one that cannot.
  ucs_status_t check_pieces();
  // Before the worker is destroyed. The peer sends these pieces again.
  // The result must outlive it, since it may still be writing there.
  [[nodiscard]] std::vector<Buffer> forget_pieces();

  // Whether `take` has something to do.
  bool has_work() const noexcept;
  bool awaits_pieces() const noexcept { return !open_.empty(); }
  // What the peer may let go of.
  std::uint64_t records() const noexcept { return next_record_ + records_.size(); }
  std::uint64_t piece_bytes() const noexcept { return landed_; }
  std::uint64_t bytes_received() const noexcept { return record_bytes_ + landed_; }
  // If some buffer is to land in GPU memory: how many bytes have landed.
  std::optional<std::uint64_t> position_if_on_gpu() const noexcept;

 private:
  struct Open {
    Frame frame;
    // The offset past its last piece.
    std::uint64_t end = 0;
    bool is_aborted = false;
  };

  struct Destination {
    std::span<std::byte> bytes;
    const DeviceBytes* on_gpu = nullptr;
  };

  struct Piece {
    // Where a rendezvous lands in place of GPU memory.
    Buffer bounce;
    Arrival arrival;
    bool is_started = false;

    std::size_t size() const noexcept {
      return arrival.rendezvous ? arrival.rendezvous->size() : arrival.packet.payload.size();
    }
  };

  void read_frame(const Packet& record, Frame& frame, const Intake& intake);
  Buffer allocate(const Frame& frame, std::size_t size, bool may_be_placed, const Intake& intake) const;
  void copy_in(std::uint64_t offset, std::span<const std::byte> bytes) const;
  void abort(const Packet& record);
  void start(std::uint64_t offset, Piece& piece);

  const DeviceCarrier::Place& place_;
  bool is_gpu_allowed_ = false;

  // Those from `next_record_` on, and those beyond a gap.
  std::deque<Packet> records_;
  std::map<std::uint64_t, Packet> early_records_;
  std::uint64_t next_record_ = 0;
  std::uint64_t record_bytes_ = 0;

  std::deque<Open> open_;
  // Both by offset. The destinations are the open frames' buffers, and end at `expected_`.
  std::map<std::uint64_t, Destination> destinations_;
  std::map<std::uint64_t, Piece> pieces_;
  std::uint64_t expected_ = 0;
  std::uint64_t landed_ = 0;
};

}  // namespace tensorcall::transport::ucx
