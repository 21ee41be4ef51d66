// Which slabs each side of a connection has told the other about, so that a slab is passed and mapped only
// once. Calls must not overlap.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "transport/shm/side_channel.h"
#include "transport/shm/slab.h"
#include "transport/stream/byte_stream.h"

namespace tensorcall::transport {

class SlabDirectory {
 public:
  SlabDirectory(SideChannel& channel, DescriptorQuota quota);

  // Returns the location of one of the slab's bytes, or kInStream if the slab cannot be passed or no location
  // names that byte.
  Location announce(const Slab& slab, Note::Type type, const std::byte* data);
  // Within a slab of copies.
  static Location advance(Location start, std::size_t bytes) noexcept {
    return start + bytes / Buffer::kAlignment;
  }
  // Lets the peer unmap what has gone unused. Every frame so far must be in the ring.
  void trim();

  // Takes in the notes that are waiting.
  void read_notes();
  // The buffer at a location that the peer sent. It takes over one hold.
  Buffer locate(Location location, std::size_t size);
  // Bytes that the peer copied into slabs.
  std::uint64_t bytes_received() const noexcept { return bytes_received_; }
  bool has_forgotten() const noexcept { return !forgotten_.empty(); }
  // Every frame that was in the ring when the notes were read must have been parsed.
  void drop_forgotten();

 private:
  struct Announced {
    std::uint32_t number = 0;
    int idle_trims = 0;
  };
  struct Known {
    // Mapped on first use, which only an authenticated peer can bring about.
    core::Descriptor file;
    std::shared_ptr<Slab> slab;
    Note::Type type{};
  };

  SideChannel& channel_;
  const DescriptorQuota quota_;

  // By a slab's id, and how the peer maps it.
  std::map<std::pair<std::uint64_t, Note::Type>, Announced> announced_;
  std::uint32_t last_number_ = 0;

  std::unordered_map<std::uint32_t, Known> known_;
  std::vector<std::uint32_t> forgotten_;
  std::uint64_t bytes_received_ = 0;
};

}  // namespace tensorcall::transport
