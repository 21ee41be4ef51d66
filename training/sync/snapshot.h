// One version of a model on its publisher. It never changes once it is made, so any thread may read it. It
// knows when each part of it changed, so a receiver that has missed any number of versions gets what it
// lacks.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "training/sync/blocks.h"
#include "training/sync/chunk.h"
#include "training/sync/sparse_delta.h"

namespace tensorcall::training {

struct Snapshot {
  // In all of these, `base` is the version that the receiver holds, or 0.
  LayoutPatch layout_since(std::uint64_t base) const;
  std::vector<Listed> list(const Blocks& blocks, std::uint64_t base) const;
  // A delta if `base` is not 0 and there is one.
  EncodedBlock read(const Block& block, std::uint64_t base, SparseEncoder& encoder) const;

  // The row-major elements of a tensor that is not tied.
  Bytes elements(std::size_t tensor) const;

  struct Entry {
    // When it came to its index.
    std::uint64_t placed = 0;
    std::size_t first_chunk = 0;
  };

  Stamp stamp;
  Layout layout;
  Value metadata;
  std::uint64_t metadata_changed = 0;
  std::uint64_t described = 0;
  std::vector<Entry> entries;
  std::vector<std::shared_ptr<Chunk>> chunks;
  std::size_t bytes = 0;
};

}  // namespace tensorcall::training
