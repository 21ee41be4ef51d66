// One version of one chunk of a published tensor. Thread-safe.
//
// Versions share their memory: a chunk that changes in few places hands its bytes on to its successor, and
// keeps only the delta that undoes the change. So a publisher holds one copy of the model, and a slow
// receiver can still finish the version that it began.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "training/sync/box.h"
#include "training/sync/chunk_memory.h"
#include "training/sync/digest.h"
#include "training/sync/encodings.h"

namespace tensorcall::training {

// What led to a chunk. It lasts for as long as the publisher's history holds it.
struct Change {
  // The first version that had the elements before it.
  std::uint64_t from = 0;
  EncodedBlock delta;
  std::weak_ptr<const Change> earlier;
};

using Deltas = detail::SmallVector<EncodedBlock, 2>;

class Chunk {
 public:
  Chunk(Buffer bytes, std::uint64_t since, std::weak_ptr<const Change> change = {}) noexcept;

  Chunk(const Chunk&) = delete;
  Chunk& operator=(const Chunk&) = delete;
  ~Chunk();

  // The successor that a sparse change makes of `bytes`, which must come from `old.bytes()`.
  static std::shared_ptr<Chunk> patch(Chunk& old, Buffer bytes, std::uint64_t since,
                                      const std::shared_ptr<const Change>& change, ChunkMemory& memory);

  // The first version that has these elements.
  std::uint64_t since() const noexcept { return since_; }
  const std::weak_ptr<const Change>& change() const noexcept { return change_; }
  // Those that lead here from that version. None unless all are at hand.
  Deltas deltas_since(std::uint64_t version) const;

  // They do not change while they are held.
  Buffer bytes() const;
  // For a chunk that nobody will read again.
  void drop_bytes() noexcept;
  // These two are for a box of it, in the shape that it has.
  Bytes read(DType dtype, const Shape& shape, const Box& box) const;
  Digest digest(DType dtype, const Shape& shape, const Box& box) const;

 private:
  const std::uint64_t since_;
  const std::weak_ptr<const Change> change_;
  // Set before any version has this chunk.
  Digest digest_;

  mutable std::mutex mutex_;
  // Either the first of these, or the other two.
  Buffer bytes_;
  std::shared_ptr<Chunk> successor_;
  Bytes undo_;
  // Receivers that hold the same slice ask for the same boxes.
  mutable std::map<Box, Digest> digests_of_boxes_;
};

}  // namespace tensorcall::training
