// Arguments that were encoded once, for any number of calls. Never changed once it is made.
#pragma once

#include "python/native/gil.h"
#include "rpc/message/encoded.h"

namespace tensorcall::python {

struct Encoded {
  // Null unless the object is one. Needs the GIL.
  static const Encoded* in(nb::handle object) noexcept {
    return object.type().is(type) ? nb::inst_ptr<Encoded>(object) : nullptr;
  }

  static inline nb::handle type;

  rpc::Encoded message;
  bool can_be_result = false;  // if it holds one positional value
};

}  // namespace tensorcall::python
