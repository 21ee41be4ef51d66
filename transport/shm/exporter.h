// The arenas and slabs that a connection has passed to its peer, so that each is passed and mapped only once.
// Calls must not overlap.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>

#include "transport/shm/location.h"
#include "transport/shm/send_arena.h"
#include "transport/shm/slab.h"

namespace tensorcall::transport {

class Exporter {
 public:
  explicit Exporter(SideChannel& channel);

  // Both return the location of one of its bytes, or kInStream if it cannot be passed or no location names
  // that byte.
  Location locate(const std::shared_ptr<SendArena>& arena, const std::byte* data);
  Location locate(const Slab& slab, Note::Type type, const std::byte* data);
  // Lets the peer unmap what has gone, or gone unused. Every frame so far must be in the ring.
  void trim();

 private:
  struct PassedSlab {
    std::uint32_t number = 0;
    int idle_trims = 0;
  };

  // Returns its number, or 0.
  std::uint32_t pass(Note::Type type, const core::Descriptor& file);

  SideChannel& channel_;
  std::map<std::weak_ptr<SendArena>, std::uint32_t, std::owner_less<>> arenas_;
  // By a slab's id, and how the peer maps it.
  std::map<std::pair<std::uint64_t, Note::Type>, PassedSlab> slabs_;
  std::uint32_t last_number_ = 0;
};

}  // namespace tensorcall::transport
