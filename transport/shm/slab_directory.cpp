#include "transport/shm/slab_directory.h"

#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <limits>

namespace tensorcall::transport {
namespace {

constexpr std::size_t kMaxAnnounced = 512;
// The sender counts a slab as gone a little before the receiver may drop it.
constexpr std::size_t kMaxKnown = 2 * kMaxAnnounced;
constexpr int kTrimsUntilForgotten = 10;

// A location is a slab's number, then an offset.
constexpr int kOffsetBits = 32;
constexpr std::uint64_t kLargestSlab = (std::uint64_t{1} << kOffsetBits) * Buffer::kAlignment;

// What an offset counts. A shared view cannot be moved to an aligned place, so its unit is as fine as can be.
std::size_t offset_unit(const Slab& slab, Note::Type type) noexcept {
  return type == Note::Type::shared_slab ? std::bit_ceil((slab.capacity() >> kOffsetBits) + 1)
                                         : Buffer::kAlignment;
}

bool passes_a_slab(Note::Type type) noexcept {
  return type == Note::Type::copy_slab || type == Note::Type::gift_slab || type == Note::Type::shared_slab;
}

}  // namespace

SlabDirectory::SlabDirectory(SideChannel& channel, DescriptorQuota quota)
    : channel_(channel), quota_(std::move(quota)) {
  // A shared model announces all its slabs at once. The kernel charges a note less than 1 KiB.
  const int room = kMaxAnnounced << 10;
  ::setsockopt(channel.descriptor(), SOL_SOCKET, SO_SNDBUF, &room, sizeof room);
}

Location SlabDirectory::announce(const Slab& slab, Note::Type type, const std::byte* data) {
  const auto offset = static_cast<std::size_t>(data - slab.data());
  const std::size_t unit = offset_unit(slab, type);
  if (offset % unit != 0) return kInStream;
  const std::pair key(slab.id(), type);
  auto entry = announced_.find(key);
  if (entry == announced_.end()) {
    if (!slab.file() || slab.capacity() >= kLargestSlab || announced_.size() == kMaxAnnounced ||
        last_number_ == std::numeric_limits<std::uint32_t>::max() ||
        !channel_.send({type, last_number_ + 1}, slab.file())) {
      return kInStream;
    }
    entry = announced_.emplace(key, Announced{++last_number_}).first;
  }
  entry->second.idle_trims = 0;
  return Location{entry->second.number} << kOffsetBits | offset / unit;
}

void SlabDirectory::trim() {
  for (auto entry = announced_.begin(); entry != announced_.end();) {
    auto& [number, idle_trims] = entry->second;
    const bool forgotten = ++idle_trims > kTrimsUntilForgotten && channel_.send({Note::Type::forget, number});
    entry = forgotten ? announced_.erase(entry) : std::next(entry);
  }
}

void SlabDirectory::read_notes() {
  // More than a socket holds, and still an end if the peer keeps writing.
  for (std::size_t count = 0; count < kMaxKnown; ++count) {
    core::Descriptor file;
    const auto note = channel_.receive(file);
    if (!note) return;
    if (note->type == Note::Type::doorbell) continue;
    if (note->type == Note::Type::forget && forgotten_.size() < kMaxKnown) {
      forgotten_.push_back(note->number);
    } else if (passes_a_slab(note->type) && file && known_.size() < kMaxKnown) {
      known_[note->number] = {.file = std::move(file), .type = note->type};
    } else {
      throw SerializationError("the peer sent an unexpected note");
    }
  }
}

Buffer SlabDirectory::locate(Location location, std::size_t size) {
  const auto number = static_cast<std::uint32_t>(location >> kOffsetBits);
  auto entry = known_.find(number);
  if (entry == known_.end()) {
    // The note was sent before the frame, so it is in the socket.
    read_notes();
    entry = known_.find(number);
    if (entry == known_.end()) throw SerializationError("the peer referred to a slab that it never sent");
  }
  Known& known = entry->second;
  const bool copied = known.type == Note::Type::copy_slab;
  if (!known.slab) {
    known.slab = std::make_shared<Slab>(std::move(known.file), copied ? nullptr : quota_.take(),
                                        known.type == Note::Type::shared_slab);
  }
  const std::size_t offset = static_cast<std::uint32_t>(location) * offset_unit(*known.slab, known.type);
  if (offset > known.slab->capacity() || size > known.slab->capacity() - offset) {
    throw SerializationError("the peer referred to bytes beyond the end of a slab");
  }
  if (copied) bytes_received_ += size;
  return {known.slab->data() + offset, size, detail::make_ref<SlabHold>(known.slab)};
}

void SlabDirectory::drop_forgotten() {
  for (const std::uint32_t number : forgotten_) known_.erase(number);
  forgotten_.clear();
}

}  // namespace tensorcall::transport
