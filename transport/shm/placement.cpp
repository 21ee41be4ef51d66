#include "transport/shm/placement.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/copy.h"
#include "transport/parts.h"

namespace tensorcall::transport {
namespace {

// A buffer keeps its whole slab alive. A small one, such as a loss that the receiver files away, must not.
constexpr std::size_t kSmallestInSlab = std::size_t{4} << 10;

}  // namespace

bool Placement::applies_to(const Frame& frame) noexcept { return frame.size() >= SlabPool::kSmallest; }

Placement::Placement(const Frame& frame, SlabPool& pool, SlabDirectory& directory) {
  std::size_t to_copy = 0;
  for_each_buffer(frame, [&](std::span<const Frame::Part> parts, std::size_t size) {
    const Buffer& buffer = parts.front().buffer;
    auto* hold = is_gift(parts) ? dynamic_cast<SlabHold*>(buffer.storage()) : nullptr;
    // A slab without its descriptor is a peer's copy slab, or one that the quota had no room for.
    const bool given = hold != nullptr && hold->slab()->file() && !hold->forked() && hold->take_offer();
    Location location = given ? directory.announce(*hold->slab(), Note::Type::gift_slab) : kInStream;
    if (location != kInStream) {
      location =
          SlabDirectory::advance(location, static_cast<std::size_t>(buffer.data() - hold->slab()->data()));
      slabs_.push_back(hold->slab().get());
    } else if (size >= kSmallestInSlab) {
      to_copy += core::round_up(size, Buffer::kAlignment);
    }
    locations_.push_back(location);
  });
  if (to_copy >= SlabPool::kSmallest) place_copies(frame, to_copy, pool, directory);
}

void Placement::place_copies(const Frame& frame, std::size_t bytes, SlabPool& pool,
                             SlabDirectory& directory) {
  hold_ = pool.acquire(bytes);
  if (!hold_) return;
  Slab& slab = *hold_->slab();
  const Location start = directory.announce(slab, Note::Type::copy_slab);
  if (start == kInStream) return;
  bypass_cache_ = bytes >= core::kLargerThanCache;
  std::size_t offset = 0;
  Location* location = locations_.begin();
  for_each_buffer(frame, [&](std::span<const Frame::Part> parts, std::size_t size) {
    if (*location == kInStream && size >= kSmallestInSlab) {
      *location = SlabDirectory::advance(start, offset);
      slabs_.push_back(&slab);
      for (const Frame::Part& part : parts) {
        if (part.buffer.size() != 0)
          copies_.push_back({part.buffer.data(), slab.data() + offset, part.buffer.size()});
        offset += part.buffer.size();
      }
      offset = core::round_up(offset, Buffer::kAlignment);
    }
    ++location;
  });
}

std::size_t Placement::copy(std::size_t most, core::CopyCrew& crew) noexcept {
  std::array<Copy, 256> pieces;
  std::size_t count = 0;
  std::size_t copied = 0;
  while (!done() && copied < most) {
    Copy& next = copies_[next_];
    const std::size_t size =
        std::min({next.size, most - copied, bypass_cache_ ? core::CopyCrew::kPiece : most});
    if (bypass_cache_) {
      pieces[count++] = {next.from, next.to, size};
      if (count == pieces.size()) crew.run({pieces.data(), std::exchange(count, 0)});
    } else {
      std::memcpy(next.to, next.from, size);
    }
    next = {next.from + size, next.to + size, next.size - size};
    copied += size;
    if (next.size == 0) ++next_;
  }
  if (count != 0) crew.run({pieces.data(), count});
  return copied;
}

// If the frame then never arrives, its holds are never dropped. The pool forgets such a slab in time.
std::span<const Location> Placement::commit() noexcept {
  for (Slab* slab : slabs_) slab->add_holds(1);
  // Dropped before the frame leaves, so that the slab is idle as soon as the receiver is done with it.
  hold_ = {};
  return slabs_.empty() ? std::span<const Location>() : locations_;
}

}  // namespace tensorcall::transport
