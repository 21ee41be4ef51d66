// An agent's GPU memory. Making and mapping a block takes far longer than copying into it, so blocks are kept
// and cut into ranges. No stream uses a range that is free. Thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "core/os/clock.h"
#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

class Pool;

// A message of up to this size is copied whole. It is also what a larger one takes on its sender's GPU while
// it leaves piece by piece.
std::size_t window_bytes(const Gpu& gpu) noexcept;

// A peer maps whole blocks, so what it is not meant to see lies in others.
enum class Purpose : std::uint8_t {
  staging,  // copies of tensors that are sent
  lending,  // tensors from `allocate`
  holding,  // received tensors that were copied here, and snapshots; never exported
};

// A block of the pool's.
class Segment {
 public:
  // Ranges are only ever cut from a segment of their own GPU, purpose and class of size.
  using Kind = std::tuple<Gpu*, Purpose, bool>;

  Segment(Kind kind, std::shared_ptr<Block> block);
  ~Segment();

  // Unique in the process, and not zero.
  std::uint64_t id() const noexcept { return id_; }
  Gpu& gpu() const noexcept { return *std::get<Gpu*>(kind_); }
  Purpose purpose() const noexcept { return std::get<Purpose>(kind_); }
  const std::shared_ptr<Block>& block() const noexcept { return block_; }
  std::byte* data() const noexcept { return data_; }

  // The destructor calls it, on any thread.
  void when_freed(std::function<void()> callback);

 private:
  friend class Pool;

  const Kind kind_;
  const std::uint64_t id_;
  const std::shared_ptr<Block> block_;
  std::byte* const data_;

  std::mutex mutex_;
  std::vector<std::function<void()>> on_free_;

  // Under the pool's lock. Sizes by offset.
  std::map<std::size_t, std::size_t> free_;
  core::Time last_freed_;
};

// Goes back to the pool when it is destroyed.
class Range {
 public:
  Range(std::shared_ptr<Pool> pool, std::shared_ptr<Segment> segment, std::size_t offset,
        std::size_t size) noexcept
      : pool_(std::move(pool)), segment_(std::move(segment)), offset_(offset), size_(size) {}
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range();

  Segment& segment() const noexcept { return *segment_; }
  std::byte* data() const noexcept { return segment_->data() + offset_; }

  // A peer may use it for ever, and can no longer say when it is done. So its segment is never used again.
  void forsake() const noexcept;

 private:
  const std::shared_ptr<Pool> pool_;
  std::shared_ptr<Segment> segment_;
  const std::size_t offset_;
  const std::size_t size_;
};

class Pool : public std::enable_shared_from_this<Pool> {
 public:
  struct Wanted {
    Gpu* gpu;
    std::size_t size;
  };

  // A range for each, or a DeviceError. It may wait for the GPU. If that is full, it also waits a little for
  // memory that is on its way back from a stream or a peer.
  std::vector<std::shared_ptr<Range>> allocate(Purpose purpose, std::span<const Wanted> wanted);
  // The same, or nothing if that would leave the GPU short of room for one more copy of it all, which its
  // receiver may have to make. It does not wait for memory to come back.
  std::optional<std::vector<std::shared_ptr<Range>>> allocate_if_room(Purpose purpose,
                                                                      std::span<const Wanted> wanted);
  // The same from the segments that there are, or nothing. It never waits.
  std::optional<std::vector<std::shared_ptr<Range>>> reuse(Purpose purpose, std::span<const Wanted> wanted);

  // Of its segments.
  std::size_t bytes();
  // Frees the segments that have lain idle for some seconds.
  void trim();
  // From here on, a segment is freed with its last range.
  void close();

 private:
  friend class Range;

  // Ordered so that the first at or after a size is the best fit.
  using Gap = std::tuple<Segment::Kind, std::size_t, Segment*, std::size_t>;

  // One tensor of a message.
  struct Need {
    Segment::Kind kind;
    std::size_t size;
    // A new segment has room for the rest of the message too, so that a peer has few to map.
    std::size_t segment_size;
  };

  static std::vector<Need> needs_of(Purpose purpose, std::span<const Wanted> wanted);
  bool has_room_for(std::span<const Wanted> wanted);
  // These three return null if they find no room.
  std::shared_ptr<Range> allocate_one(Need need, Duration timeout);
  std::shared_ptr<Range> cut(const Need& need, bool at_any_price);
  std::shared_ptr<Range> grow(const Need& need);
  // Returns whether that has retired the segment.
  bool release(Segment& segment, std::size_t offset, std::size_t size) noexcept;
  void retire_if(const std::function<bool(const Segment&)>& is_due);

  static bool is_idle(const Segment& segment) noexcept;
  std::size_t spare_bytes(const Gpu& gpu) const noexcept;
  void add_gap(Segment& segment, std::size_t offset, std::size_t size);
  void remove_gap(Segment& segment, std::size_t offset);

  std::mutex mutex_;
  // Those that ranges may still be cut from.
  std::map<const Segment*, std::shared_ptr<Segment>> segments_;
  std::set<Gap> gaps_;
  bool closed_ = false;
};

}  // namespace tensorcall::transport::cuda
