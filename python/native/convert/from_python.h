// Python objects to Values, which refer to the objects' memory. The rarer types are left to
// tensorcall._values. Needs the GIL.
#pragma once

#include <cstdint>
#include <optional>

#include <tensorcall/value.h>

#include "python/native/gil.h"
#include "python/native/serve/exposure.h"
#include "python/native/serve/snapshot.h"

namespace tensorcall::python {

// What values are made for.
enum class Use : std::uint8_t {
  send,    // one message, which may hand over the memory of gifts
  encode,  // any number of messages
  save,    // a file, for which CUDA tensors are copied to the host
};

// `classes` are the sending agent's tensorcall._classes.Classes. They are null where only data can go, as in
// a file: a tensor is then read without its attributes.
//
// If it holds anything but plain data and tensors, all of it is pickled, so that the pickle sees every
// reference.
Value to_value(nb::handle object, Use use, nb::handle classes = {});
// These are for a result, to which the caller has one reference. The first keeps the GIL, and returns nothing
// if that takes more than the common types.
std::optional<Value> to_value_if_common(nb::handle object, nb::handle classes, Exposure& exposure);
Value to_value(nb::handle object, nb::handle classes, Exposure& exposure, Snapshot& snapshot);
// The values of a call.
void to_values(const nb::tuple& args, const nb::dict& kwargs, Use use, nb::handle classes,
               detail::Values& values);

}  // namespace tensorcall::python
