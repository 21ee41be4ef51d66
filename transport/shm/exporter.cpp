#include "transport/shm/exporter.h"

#include <sys/socket.h>

#include <limits>

namespace tensorcall::transport {
namespace {

constexpr int kTrimsUntilForgotten = 10;

Location location_of(std::uint32_t number, std::size_t offset, std::size_t unit) noexcept {
  const bool has_one = offset % unit == 0 && offset / unit >> kOffsetBits == 0;
  return has_one ? Location{number} << kOffsetBits | offset / unit : kInStream;
}

}  // namespace

Exporter::Exporter(SideChannel& channel) : channel_(channel) {
  // A shared model passes all its slabs at once. The kernel charges a note less than 1 KiB.
  const int room = kMostPassed << 10;
  ::setsockopt(channel.descriptor(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
}

Location Exporter::locate(const std::shared_ptr<SendArena>& arena, const std::byte* data) {
  auto entry = arenas_.find(arena);
  if (entry == arenas_.end()) {
    const std::uint32_t number = pass(Note::Type::arena, arena->file());
    if (number == 0) return kInStream;
    arena->file() = {};
    entry = arenas_.emplace(arena, number).first;
  }
  return location_of(entry->second, data - arena->data(), offset_unit(Note::Type::arena, arena->capacity()));
}

Location Exporter::locate(const Slab& slab, Note::Type type, const std::byte* data) {
  const std::pair key(slab.id(), type);
  auto entry = slabs_.find(key);
  if (entry == slabs_.end()) {
    const std::uint32_t number = pass(type, slab.file());
    if (number == 0) return kInStream;
    entry = slabs_.emplace(key, PassedSlab{number}).first;
  }
  entry->second.idle_trims = 0;
  return location_of(entry->second.number, data - slab.data(), offset_unit(type, slab.capacity()));
}

void Exporter::trim() {
  const auto forget = [&](std::uint32_t number) { return channel_.send({Note::Type::forget, number}); };
  std::erase_if(arenas_, [&](const auto& entry) { return entry.first.expired() && forget(entry.second); });
  for (auto entry = slabs_.begin(); entry != slabs_.end();) {
    auto& [number, idle_trims] = entry->second;
    entry = ++idle_trims > kTrimsUntilForgotten && forget(number) ? slabs_.erase(entry) : std::next(entry);
  }
}

std::uint32_t Exporter::pass(Note::Type type, const core::Descriptor& file) {
  const bool has_room = arenas_.size() + slabs_.size() < kMostPassed &&
                        last_number_ != std::numeric_limits<std::uint32_t>::max();
  return file && has_room && channel_.send({type, last_number_ + 1}, file) ? ++last_number_ : 0;
}

}  // namespace tensorcall::transport
