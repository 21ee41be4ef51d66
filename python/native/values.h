// Python objects to Values and back. Tensors are never copied. The rarer types are left to
// tensorcall._values. Needs the GIL.
#pragma once

#include <cstdint>

#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// If it holds anything but plain data and tensors, all of it is pickled, so that the pickle sees every
// reference.
Value to_value(nb::handle object);
// The values of a call.
void to_values(const nb::tuple& args, const nb::dict& kwargs, detail::Values& values);

// How values become objects.
struct Receiver {
  // detail::kTorch or detail::kNumpy makes every tensor of that kind.
  std::uint8_t kind = 0;
  // The agent's tensorcall._classes.Classes. Without it, pickled objects are refused.
  nb::handle classes;
};

// The kind that `tensors=` names. Throws UsageError.
std::uint8_t tensor_kind(nb::handle name);

nb::object to_python(const Value& value, const Receiver& receiver);

struct Arguments {
  nb::object args;
  // Null if there are none.
  nb::object kwargs;
};
Arguments to_arguments(const detail::Values& values, const Receiver& receiver);

}  // namespace tensorcall::python
