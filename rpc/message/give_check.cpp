#include "rpc/message/give_check.h"

#include <algorithm>

#include <tensorcall/detail/value_access.h>

namespace tensorcall::rpc {
namespace {

using detail::ValueAccess;

bool is_offered(const Buffer& buffer) noexcept {
  return buffer.storage() != nullptr && buffer.storage()->offered();
}

// The encoder has bounded the depth. `shared` says that a container around the value has another handle.
[[gnu::noinline]] void visit(const Value& value, bool shared) noexcept {
  using Kind = Value::Kind;
  const Kind kind = value.kind();
  if (kind == Kind::tensor) {
    const Buffer& buffer = ValueAccess::tensor(value).buffer;
    if (is_offered(buffer) && (shared || !ValueAccess::unique(value))) buffer.storage()->take_offer();
  } else if (kind == Kind::list || kind == Kind::tuple || kind == Kind::set || kind == Kind::frozenset) {
    for (const Value& item : value.items()) visit(item, shared || !ValueAccess::unique(value));
  } else if (kind == Kind::dict || kind == Kind::ordered_dict) {
    for (const auto entries : {value.entries(), value.attributes()}) {
      for (const auto& [key, item] : entries) {
        visit(key, shared || !ValueAccess::unique(value));
        visit(item, shared || !ValueAccess::unique(value));
      }
    }
  }
}

}  // namespace

void keep_shared_gifts(std::span<const Value> values, const Frame& frame) noexcept {
  const auto is_gift = [](const Frame::Part& part) { return is_offered(part.buffer); };
  if (std::none_of(frame.parts.begin(), frame.parts.end(), is_gift)) return;
  for (const Value& value : values) visit(value, false);
}

}  // namespace tensorcall::rpc
