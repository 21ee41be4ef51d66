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

bool Placement::applies_to(const Frame& frame) noexcept {
  return frame.size() >= SlabPool::kSmallest ||
         std::any_of(frame.parts.begin(), frame.parts.end(),
                     [](const Frame::Part& part) { return part.buffer.is_shared(); });
}

Placement::Placement(const Frame& frame, SlabPool& pool, SlabDirectory& directory) {
  std::size_t to_copy = 0;
  for_each_buffer(frame, [&](std::span<const Frame::Part> parts, std::size_t size) {
    const Location location = leave_in_place(parts, directory);
    if (location == kInStream && size >= kSmallestInSlab) to_copy += core::round_up(size, Buffer::kAlignment);
    locations_.push_back(location);
  });
  if (to_copy >= SlabPool::kSmallest) place_copies(frame, to_copy, pool, directory);
}

Location Placement::leave_in_place(std::span<const Frame::Part> parts, SlabDirectory& directory) {
  const Buffer& buffer = parts.front().buffer;
  const bool shared = is_shared(parts);
  // A small gift would keep its neighbours' slab alive, and is faster through the ring.
  if (!shared && (!is_gift(parts) || buffer.size() < SlabPool::kSmallest)) return kInStream;
  auto* hold = dynamic_cast<SlabHold*>(shared ? buffer.storage()->shared() : buffer.storage());
  // A slab without its descriptor is a peer's copy slab, or one that the quota had no room for.
  if (hold == nullptr || !hold->slab()->file()) return kInStream;
  if (shared) {
    hold->mark_lent();
  } else if (hold->forked() || !hold->can_be_given() || !hold->take_offer()) {
    return kInStream;
  }
  const Location location = directory.announce(
      *hold->slab(), shared ? Note::Type::shared_slab : Note::Type::gift_slab, buffer.data());
  if (location != kInStream) slabs_.push_back(hold->slab().get());
  return location;
}

void Placement::place_copies(const Frame& frame, std::size_t bytes, SlabPool& pool,
                             SlabDirectory& directory) {
  hold_ = pool.acquire(bytes);
  if (!hold_) return;
  Slab& slab = *hold_->slab();
  const Location start = directory.announce(slab, Note::Type::copy_slab, slab.data());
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
