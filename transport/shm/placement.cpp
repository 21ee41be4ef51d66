#include "transport/shm/placement.h"

#include <algorithm>

#include "transport/parts.h"
#include "transport/shm/slab_pool.h"

namespace tensorcall::transport {

bool Placement::applies_to(const Frame& frame) noexcept {
  return frame.size() >= SlabAllocator::kSmallestGift ||
         std::any_of(frame.parts.begin(), frame.parts.end(),
                     [](const Frame::Part& part) { return part.buffer.is_shared(); });
}

Placement::Placement(const Frame& frame, SendArenas& arenas, Exporter& exporter) {
  const std::size_t smallest = std::min(SlabAllocator::kSmallestGift, core::smallest_in_arena());
  locations_.reserve(frame.parts.size());
  for_each_buffer(frame, [&](Parts parts, std::size_t size) {
    if (size < smallest && !is_shared(parts)) return locations_.push_back(kInStream);
    Location location = leave_in_slab(parts, exporter);
    if (location == kInStream) location = leave_in_arena(parts, arenas, exporter);
    if (location == kInStream) location = copy_to_arena(parts, size, arenas, exporter);
    locations_.push_back(location);
  });
}

Location Placement::leave_in_arena(Parts parts, const SendArenas& arenas, Exporter& exporter) {
  const Buffer& buffer = parts.front().buffer;
  SendPages* pages = is_gift(parts) ? SendPages::of(buffer, arenas) : nullptr;
  if (pages == nullptr || !pages->take_offer()) return kInStream;
  const Location location = lend(detail::Ref<SendPages>::to(*pages), buffer.data(), exporter);
  if (location != kInStream) bytes_copied_earlier_ += buffer.size();
  return location;
}

Location Placement::leave_in_slab(Parts parts, Exporter& exporter) {
  const Buffer& buffer = parts.front().buffer;
  const bool shared = is_shared(parts);
  // A small gift would keep its neighbours' slab alive, and is faster through the ring.
  if (!shared && (!is_gift(parts) || buffer.size() < SlabAllocator::kSmallestGift)) return kInStream;
  auto* hold = dynamic_cast<SlabHold*>(shared ? buffer.storage()->shared() : buffer.storage());
  // A slab without its descriptor is one that the quota had no room for.
  if (hold == nullptr || !hold->slab()->file() || hold->slab()->is_private()) return kInStream;
  // A part of a tensor would keep all of it alive.
  const bool is_most_of_it = buffer.size() >= hold->size() - hold->size() / 8;
  if (!shared &&
      (!is_most_of_it || hold->has_uncounted_reader() || !hold->can_be_given() || !hold->take_offer()))
    return kInStream;
  hold->mark_lent();
  const Location location =
      exporter.locate(*hold->slab(), shared ? Note::Type::shared_slab : Note::Type::gift_slab, buffer.data());
  if (location != kInStream) slabs_.push_back(hold->slab().get());
  return location;
}

Location Placement::copy_to_arena(Parts parts, std::size_t size, SendArenas& arenas, Exporter& exporter) {
  Buffer copy = arenas.allocate(size);
  if (copy.storage() == nullptr) return kInStream;
  std::byte* to = copy.data();
  auto* pages = static_cast<SendPages*>(std::move(copy).take_storage().leak());
  const Location location = lend(detail::Ref<SendPages>::adopt(pages), to, exporter);
  if (location == kInStream) return kInStream;
  for (const Frame::Part& part : parts) to = copies_.add(part.buffer.bytes(), to);
  return location;
}

Location Placement::lend(detail::Ref<SendPages> pages, const std::byte* data, Exporter& exporter) {
  const Location location = exporter.locate(pages->arena(), data);
  if (location != kInStream) pages_.push_back(std::move(pages));
  return location;
}

std::span<const Location> Placement::commit() {
  for (Slab* slab : slabs_) slab->add_holds(1);
  for (const auto& pages : pages_) pages->lend();
  return slabs_.empty() && pages_.empty() ? std::span<const Location>() : locations_;
}

}  // namespace tensorcall::transport
