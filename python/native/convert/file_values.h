// Python objects to the Value that a file holds, and back. Needs the GIL.
//
// A file keeps more than a message does: which tensors and bytearrays are one object, the attributes of
// tensors, and the storages that their views share. All else is left to the converters of messages.
#pragma once

#include "python/native/convert/values.h"
#include "serde/file/file.h"

namespace tensorcall::python {

// Throws SerializationError for what a file cannot hold, without saying where that is.
Value to_file_value(nb::handle object);

// Returns the object, and a list of (tensor, attributes) for the caller to put together.
nb::object from_file_value(serde::Loaded loaded, const Receiver& receiver);

}  // namespace tensorcall::python
