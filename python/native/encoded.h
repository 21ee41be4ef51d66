// Arguments that were encoded once, for any number of calls. Never changed once it is made.
#pragma once

#include <tensorcall/detail/value_access.h>

#include "python/native/gil.h"
#include "rpc/engine.h"

namespace tensorcall::python {

struct Encoded {
  // Null unless the object is one. Needs the GIL.
  static const Encoded* in(nb::handle object) noexcept {
    return object.type().is(type) ? nb::inst_ptr<Encoded>(object) : nullptr;
  }

  bool can_be_result() const noexcept {
    const detail::Tag tag = values.size() == 1 ? detail::ValueAccess::tag(values[0]) : detail::Tag::keywords;
    return tag != detail::Tag::keywords && tag != detail::Tag::pickled_arguments;
  }

  static inline nb::handle type;

  detail::Values values;
  rpc::Encoded message;
};

}  // namespace tensorcall::python
