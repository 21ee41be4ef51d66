// Arguments that were encoded once, for any number of calls. Never changed once it is made.
#pragma once

#include "python/native/gil.h"
#include "rpc/engine.h"

namespace tensorcall::python {

struct Encoded {
  // Null unless the object is one. Needs the GIL.
  static const Encoded* in(nb::handle object) noexcept {
    return object.type().is(type) ? nb::inst_ptr<Encoded>(object) : nullptr;
  }

  static inline nb::handle type;

  detail::Values values;
  rpc::Encoded message;
};

}  // namespace tensorcall::python
