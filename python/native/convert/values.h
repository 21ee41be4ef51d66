// Values to Python objects and, through from_python.h, back. The rarer types are left to
// tensorcall._values. Needs the GIL.
#pragma once

#include <cstdint>
#include <string_view>

#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "python/native/convert/from_python.h"
#include "python/native/gil.h"

namespace tensorcall::python {

// How values become objects.
struct Receiver {
  // detail::kTorch or detail::kNumpy makes every tensor of that kind.
  std::uint8_t kind = 0;
  // The agent's tensorcall._classes.Classes. Without it, pickled objects are refused.
  nb::handle classes;
  // Bounds the work that shared references may cause.
  std::uint64_t max_values = Limits().max_values;
};

// The kind that `tensors=` names. Throws UsageError.
std::uint8_t tensor_kind(nb::handle name);

// Throws UsageError.
DType dtype_named(std::string_view name);

// `into` is null, or what tensorcall._into.outline returns. A tensor that is about to be stored in one of its
// targets is only a view of the message, on whichever device that lies.
nb::object to_python(const Value& value, const Receiver& receiver, nb::handle into = {});
// The part of such an `into` that an item of a list or tuple goes to. It may be null.
nb::handle item_of(nb::handle into, std::size_t index) noexcept;

struct Arguments {
  nb::object args;
  // Null if there are none.
  nb::object kwargs;
};
Arguments to_arguments(const detail::Values& values, const Receiver& receiver);

}  // namespace tensorcall::python
