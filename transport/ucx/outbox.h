// The large frames that the peer does not have yet, cut into pieces. Calls must not overlap.
#pragma once

#include <chrono>
#include <deque>
#include <list>
#include <optional>
#include <vector>

#include <tensorcall/frame.h>

#include "transport/bulk/device_carrier.h"
#include "transport/stream/span_queue.h"
#include "transport/ucx/packet.h"

namespace tensorcall::transport::ucx {

// The payload of a frame's record: `whole` with the buffers, or `open` without.
Buffer describe(const Frame& frame, bool with_buffers);

class Outbox {
 public:
  struct Piece {
    PacketHeader header{.kind = PacketHeader::Kind::piece};
    // One range of the frame's memory, or several short ones, which are sent from a copy.
    SpanQueue source;
    // Set while that range is in GPU memory.
    const DeviceBytes* on_gpu = nullptr;
    Buffer copy;
    bool is_packed = false;

    std::span<const std::byte> bytes() const noexcept;
    void make_copy();
  };

  // What to send next. The opening comes first, unless it is empty.
  struct Next {
    Buffer opening;
    Piece* piece = nullptr;
  };

  void add(Frame frame);
  bool empty() const noexcept { return frames_.empty(); }
  // Whether `next` may be called: a piece waits, and the window has room for it.
  bool can_send() const noexcept;
  // The piece stays where it is until it is acknowledged.
  Next next();
  // No worker has any piece now, and those that the peer lacks must go again.
  void rewind() noexcept { next_ = 0; }
  void acknowledge(std::uint64_t piece_bytes);
  bool has_finished() const noexcept { return !finished_.empty(); }
  void take_finished(std::vector<Frame>& finished);
  std::uint64_t bytes_sent() const noexcept { return assigned_; }
  // If a worker has a piece in GPU memory: how many bytes the peer has acknowledged.
  std::optional<std::uint64_t> position_if_on_gpu() const noexcept;

  // Copies one more piece of the frame that no worker has. Returns false if there is none.
  bool copy_some(std::uint64_t ticket);
  // Whether a worker has a piece that lies in the frame's memory.
  bool is_lent(std::uint64_t ticket) const noexcept;
  // How long it is since this was first asked of a frame that is lent.
  std::chrono::nanoseconds time_recalled(std::uint64_t ticket);
  // Whether some of the frame has never been sent, so that it cannot arrive yet.
  bool can_drop(std::uint64_t ticket) const noexcept;
  // Forgets its unsent pieces. Returns the offset at which it is cut off, if the peer has had its opening.
  std::optional<std::uint64_t> cut_off(std::uint64_t ticket);
  // After `cut_off`, once nothing is left to copy.
  Frame drop(std::uint64_t ticket);

 private:
  struct Held {
    Frame frame;
    std::list<Piece> unsent;
    // The offset past its last piece that was sent.
    std::optional<std::uint64_t> end;
    bool is_detaching = false;
    std::optional<std::chrono::steady_clock::time_point> recalled_at;
  };

  struct Sent {
    // A list of one, since a worker knows the piece by its address.
    std::list<Piece> piece;
    std::uint64_t ticket = 0;
  };

  std::list<Held> frames_;
  // Those before `next_` have gone to the present worker.
  std::deque<Sent> unacknowledged_;
  std::size_t next_ = 0;
  std::uint64_t assigned_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::vector<Frame> finished_;
};

}  // namespace tensorcall::transport::ucx
