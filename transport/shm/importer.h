// The arenas and slabs that a connection's peer has passed, by their numbers. Calls must not overlap.
#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include <tensorcall/transport.h>

#include "transport/shm/gift_slab.h"
#include "transport/shm/location.h"
#include "transport/shm/receive_arena.h"

namespace tensorcall::transport {

class Importer {
 public:
  Importer(SideChannel& channel, DescriptorQuota quota, std::shared_ptr<Retention> retention)
      : channel_(channel), quota_(std::move(quota)), retention_(std::move(retention)) {}

  // Takes in the notes that are waiting.
  void read_notes();
  // The buffer at a location that the peer sent. It takes over those pages, or one hold.
  Buffer take(Location location, std::size_t size, const Intake& intake);
  // Bytes that the peer copied into arenas.
  std::uint64_t bytes_received() const noexcept { return bytes_received_; }
  bool has_forgotten() const noexcept { return !forgotten_.empty(); }
  // Every frame that was in the ring when the notes were read must have been parsed.
  void drop_forgotten();
  void trim();

 private:
  // Mapped on first use, which only an authenticated peer can bring about. Then one of the three is set.
  struct Passed {
    Passed(Note::Type type, core::Descriptor file) noexcept : type(type), file(std::move(file)) {}
    Passed(const Passed&) = delete;
    Passed& operator=(const Passed&) = delete;
    ~Passed();

    const Note::Type type;
    core::Descriptor file;
    std::shared_ptr<ReceiveArena> arena;
    std::shared_ptr<GiftSlab> gifts;
    std::shared_ptr<Slab> shares;
  };

  Passed& find(std::uint32_t number);
  void map(Passed& passed) const;

  SideChannel& channel_;
  const DescriptorQuota quota_;
  const std::shared_ptr<Retention> retention_;

  std::unordered_map<std::uint32_t, Passed> passed_;
  std::vector<std::uint32_t> forgotten_;
  std::uint64_t bytes_received_ = 0;
};

}  // namespace tensorcall::transport
