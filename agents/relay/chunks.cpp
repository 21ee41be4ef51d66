#include "agents/relay/chunks.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "serde/bytes/byte_io.h"

namespace tensorcall::agents::relay {

Chunks::Chunks(core::BufferPool& pool, Frame::Parts parts, std::uint64_t chunk_bytes, bool is_filled)
    : pool_(pool), chunk_bytes_(chunk_bytes), parts_(std::move(parts)) {
  std::uint64_t end = 0;
  for (const Frame::Part& part : parts_) ends_.push_back(end += part.buffer.size());
  is_present_.assign((end + chunk_bytes - 1) / chunk_bytes, is_filled);
  if (is_filled) arrivals_.resize(count());
  std::iota(arrivals_.begin(), arrivals_.end(), 0);
}

std::size_t Chunks::first_missing() const noexcept {
  return std::find(is_present_.begin(), is_present_.end(), false) - is_present_.begin();
}

std::size_t Chunks::size_of(std::size_t index) const noexcept {
  return std::min(chunk_bytes_, ends_.back() - index * chunk_bytes_);
}

// `visit` gets a slice of a part, and its offset in the chunk.
template <class Visit>
void Chunks::for_each_piece(std::size_t index, Visit visit) const {
  const std::uint64_t start = index * chunk_bytes_;
  const std::uint64_t end = start + size_of(index);
  std::size_t part = std::ranges::upper_bound(ends_, start) - ends_.begin();
  for (std::uint64_t at = start; at != end; ++part) {
    const Buffer& buffer = parts_[part].buffer;
    const std::uint64_t size = std::min(ends_[part], end) - at;
    if (size != 0) visit(buffer.slice(buffer.size() - (ends_[part] - at), size), at - start);
    at += size;
  }
}

bool Chunks::store(std::size_t index, std::span<const std::byte> bytes) {
  if (index >= count() || bytes.size() != size_of(index))
    serde::refuse("the relayed value has no chunk {} of {} bytes", index, bytes.size());
  if (is_present_[index]) return false;
  for_each_piece(index, [&](const Buffer& piece, std::size_t offset) {
    std::memcpy(piece.data(), bytes.data() + offset, piece.size());
  });
  is_present_[index] = true;
  arrivals_.push_back(index);
  return true;
}

Buffer Chunks::read(std::size_t index) const {
  if (!kept_.empty()) return kept_[index];
  const std::size_t size = size_of(index);
  Buffer chunk;
  for_each_piece(index, [&](const Buffer& piece, std::size_t offset) {
    if (piece.size() == size && !piece.is_view() && piece.storage()->is_stable()) return void(chunk = piece);
    if (offset == 0) {
      chunk = pool_.allocate(size);
      chunk.storage()->mark_stable();
    }
    std::memcpy(chunk.data() + offset, piece.data(), piece.size());
  });
  return chunk;
}

Frame::Parts Chunks::release(std::size_t first_arrival) {
  if (!kept_.empty()) return {};
  std::vector<Buffer> kept(count());
  for (std::size_t i = first_arrival; i < arrivals_.size(); ++i) kept[arrivals_[i]] = read(arrivals_[i]);
  kept_ = std::move(kept);
  return std::exchange(parts_, {});
}

}  // namespace tensorcall::agents::relay
