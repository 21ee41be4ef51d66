// Reads a pickle before Python's unpickler does, and refuses it if that would take far more memory, time or
// stack than the pickle's size suggests. Needs the GIL.
//
// The unpickler believes every length and memo index, and hashing a tuple recurses without a limit and visits
// a shared part once for each reference. So this builds the graph of the objects, and walks it wherever the
// unpickler or a built-in constructor would. What a listed class's own code does is up to that class.
#pragma once

#include <cstdint>

#include <tensorcall/value.h>

#include "python/native/gil.h"
#include "serde/bytes/byte_io.h"

namespace tensorcall::python {

// The values that one message may have Python visit or copy on top of those that it holds.
class Allowance {
 public:
  explicit Allowance(std::uint64_t max_values) noexcept : max_values_(max_values) {}

  std::uint64_t max_values() const noexcept { return max_values_; }
  std::uint64_t spent() const noexcept { return spent_; }
  void extend(std::uint64_t values) noexcept { extension_ += values; }
  // Throws SerializationError.
  void spend(std::uint64_t values) {
    spent_ += values;
    if (spent_ > extension_ && spent_ - extension_ > max_values_)
      serde::refuse("its references expand to more than {} values (max_values)", max_values_);
  }

 private:
  const std::uint64_t max_values_;
  std::uint64_t extension_ = 0;
  std::uint64_t spent_ = 0;
};

// `reader` is a tensorcall._classes.Reader, and `leaves` are the tensors that travel beside the stream.
// Throws SerializationError.
void check_pickle(serde::ByteSpan stream, const Value& leaves, nb::handle reader, Allowance& allowance);

}  // namespace tensorcall::python
