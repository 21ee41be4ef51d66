// References, and the Python objects that they refer to. Needs the GIL.
#pragma once

#include <tensorcall/reference.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// What an actor's handle gives as its peer.
struct Subject {
  Reference reference;
};

// Null unless the object is one, or is a handle.
const Subject* subject_in(nb::handle object) noexcept;
// Null unless the object is a tensorcall.Reference.
const Reference* reference_in(nb::handle object) noexcept;

// The object itself as a Value, which any thread may drop outside the core's locks.
Value kept(nb::handle object, nb::handle classes = {});
// All the objects in a Python agent are from `kept`.
nb::object kept_in(const Value& object);

void bind_references(nb::module_& module);

}  // namespace tensorcall::python
