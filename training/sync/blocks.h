// A block is what a receiver wants of one chunk. It is the unit that has a digest and a delta. Both sides
// number the blocks of a selection in the same way.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "training/sync/messages.h"

namespace tensorcall::training {

struct Block {
  std::size_t tensor = 0;
  std::size_t chunk = 0;
  // In the publisher's tensor.
  Box box;
};

class Blocks {
 public:
  Blocks() = default;
  // Throws SerializationError if the selection does not fit.
  Blocks(const Layout& layout, const Selection& selection);

  std::size_t size() const noexcept { return blocks_.size(); }
  const Block& operator[](std::size_t index) const noexcept { return blocks_[index]; }

  // Without a selection, the pieces are the tensors.
  std::size_t pieces() const noexcept { return ends_.size(); }
  std::size_t first_of(std::size_t piece) const noexcept { return piece == 0 ? 0 : ends_[piece - 1]; }
  std::size_t end_of(std::size_t piece) const noexcept { return ends_[piece]; }

 private:
  void add(std::size_t tensor, const Form& form, const Box* box);

  std::vector<Block> blocks_;
  std::vector<std::size_t> ends_;
};

}  // namespace tensorcall::training
