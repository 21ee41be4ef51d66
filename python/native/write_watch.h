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
  enum class Counter : std::uint8_t { compared, ignored };

  // Nothing unless it is a PyTorch tensor or has the buffer protocol. A subclass needs Torch::Plainly.
  static std::optional<WriteWatch> of(nb::handle object, Counter counter = Counter::compared);

  // Throws SerializationError.
  void require_unwritten() const;

 private:
  struct State {
    std::optional<std::int64_t> version;
    const void* address = nullptr;
    std::uint64_t sample = 0;

    bool operator==(const State&) const = default;
  };

  WriteWatch(nb::handle object, const State& state) : object_(nb::borrow(object)), state_(state) {}
  static std::optional<State> state_of(nb::handle object, Counter counter);

  nb::object object_;
  State state_;
};

}  // namespace tensorcall::python
