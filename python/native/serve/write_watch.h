// Notices writes to a tensor or an array that a result holds, so that its call fails instead of sending a mix
// of two versions. PyTorch counts a write only once it is complete, and NumPy never does, so this also
// compares a sample of the elements. It needs the GIL, and keeps it.
#pragma once

#include <cstdint>
#include <optional>

#include "python/native/gil.h"

namespace tensorcall::python {

class WriteWatch {
 public:
  // What shows a write.
  enum class Signs : std::uint8_t {
    sample,
    sample_and_counter,
    // Those, or every element of a writable array, which has no counter, and the whole storage
    // of a tensor whose elements cannot be read, such as a quantized one.
    all,
  };

  // Nothing unless it is a PyTorch tensor or has the buffer protocol. A subclass needs Torch::Plainly.
  static std::optional<WriteWatch> of(nb::handle object, Signs signs);

  // Throws SerializationError.
  void require_unwritten() const;

 private:
  struct State {
    std::optional<std::int64_t> version;
    const void* address = nullptr;
    std::uint64_t sample = 0;

    bool operator==(const State&) const = default;
  };

  WriteWatch(nb::handle object, Signs signs, const State& state)
      : object_(nb::borrow(object)), signs_(signs), state_(state) {}
  static std::optional<State> state_of(nb::handle object, Signs signs);

  nb::object object_;
  Signs signs_;
  State state_;
};

}  // namespace tensorcall::python
