// Python objects to Values and back. Tensors are never copied. The rarer types are left to
// tensorcall._values. Needs the GIL.
#pragma once

#include <cstdint>
#include <string_view>

#include <tensorcall/limits.h>
#include <tensorcall/value.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// What values are made for.
enum class Use : std::uint8_t {
  send,    // one message, which may hand over the memory of gifts
  encode,  // any number of messages
  save,    // a file, for which CUDA tensors are copied to the host
};

// If it holds anything but plain data and tensors, all of it is pickled, so that the pickle sees every
// reference.
Value to_value(nb::handle object, Use use);
// The values of a call.
void to_values(const nb::tuple& args, const nb::dict& kwargs, Use use, detail::Values& values);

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

nb::object to_python(const Value& value, const Receiver& receiver);

struct Arguments {
  nb::object args;
  // Null if there are none.
  nb::object kwargs;
};
Arguments to_arguments(const detail::Values& values, const Receiver& receiver);

}  // namespace tensorcall::python
