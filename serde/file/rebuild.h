// What PyTorch's functions for rebuilding a tensor would return, as Values.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "serde/file/file.h"
#include "serde/pickle/stack.h"

namespace tensorcall::serde::file {

// Throws SerializationError, TypeError or UsageError.
class Rebuilder {
 public:
  static bool knows(Symbol function) noexcept;
  Value call(Symbol function, std::span<Slot> arguments);

  // Keeps a tuple of arguments that has symbols in it, and returns the symbol that stands for it.
  Slot hold(std::span<Slot> items);

  std::vector<SharedRecord> shared_records() const;

 private:
  struct Viewed {
    Buffer record;
    std::size_t views = 0;
  };

  // The items of a tuple, whether held or not.
  std::vector<Slot> unpack(Slot& tuple) const;

  Value dense(Symbol::Name function, std::span<Slot> arguments);
  Value quantized(std::span<Slot> arguments);
  Value sparse(std::span<Slot> arguments);
  Buffer negated(const Buffer& storage, DType dtype);

  std::vector<std::vector<Slot>> held_;
  std::map<const std::byte*, Viewed> viewed_;
  std::map<std::pair<const std::byte*, DType>, Buffer> negated_;
};

}  // namespace tensorcall::serde::file
