// A frame's buffers, seen as one run of bytes that is cut into chunks. Not thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <tensorcall/frame.h>

#include "core/memory/buffer_pool.h"

namespace tensorcall::agents::relay {

class Chunks {
 public:
  Chunks(core::BufferPool& pool, Frame::Parts parts, std::uint64_t chunk_bytes, bool is_filled);

  std::size_t count() const noexcept { return is_present_.size(); }
  // The indices of those that have been stored, in that order.
  const std::vector<std::size_t>& arrivals() const noexcept { return arrivals_; }
  bool is_complete() const noexcept { return arrivals_.size() == count(); }
  std::size_t first_missing() const noexcept;

  // Returns false if it has that one already. Throws SerializationError if there is no such chunk.
  bool store(std::size_t index, std::span<const std::byte> bytes);
  // Bytes that never change. They are empty if `release` has not kept them.
  Buffer read(std::size_t index) const;
  // Returns the buffers, which are not read again. It keeps copies of the arrivals from that one on.
  Frame::Parts release(std::size_t first_arrival);

 private:
  std::size_t size_of(std::size_t index) const noexcept;
  template <class Visit>
  void for_each_piece(std::size_t index, Visit visit) const;

  core::BufferPool& pool_;
  const std::uint64_t chunk_bytes_;
  Frame::Parts parts_;
  // Where each part ends.
  std::vector<std::uint64_t> ends_;
  std::vector<bool> is_present_;
  std::vector<std::size_t> arrivals_;
  // By index. Empty before `release`.
  std::vector<Buffer> kept_;
};

}  // namespace tensorcall::agents::relay
