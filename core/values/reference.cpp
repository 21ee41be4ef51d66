#include <fmt/core.h>

#include <tensorcall/reference.h>

#include "core/os/system.h"

namespace tensorcall {

void detail::ObjectBody::fetch(Invocation& /*invocation*/) const {
  throw SerializationError("a tc::Object stays on its owner: call a function through its reference instead");
}

std::string detail::name_of_class(const std::type_info& type) { return core::name_of(type); }

void detail::throw_wrong_object(const std::type_info& expected, const Value& found) {
  const std::string wanted = fmt::format("an Object<{}>", core::name_of(expected));
  if (found.kind() != Value::Kind::object) throw_mismatch(wanted, found);
  throw TypeError(fmt::format("expected {}, but found an object of another class", wanted));
}

const Value& Reference::value() const {
  if (!*this) throw UsageError("this Reference refers to nothing: it was never assigned, or was moved from");
  return value_;
}

}  // namespace tensorcall
