#include "core/values/own_views.h"

#include <algorithm>

#include <tensorcall/convert.h>

namespace tensorcall::core {
namespace {

using detail::ValueAccess;

std::vector<Value::Entry> entries_without_views(std::span<const Value::Entry> entries) {
  std::vector<Value::Entry> copies;
  for (const auto& [key, item] : entries) copies.emplace_back(without_views(key), without_views(item));
  return copies;
}

}  // namespace

bool has_views(const Value& value) {
  using enum Value::Kind;
  if (value.kind() == tensor) return ValueAccess::tensor(value).buffer.is_view();
  if (value.kind() == bytes || value.kind() == bytearray) return ValueAccess::buffer(value).is_view();
  if (value.kind() < list) return false;
  if (value.kind() < dict) return std::ranges::any_of(value.items(), has_views);
  const auto in_entry = [](const Value::Entry& entry) {
    return has_views(entry.first) || has_views(entry.second);
  };
  return std::ranges::any_of(value.entries(), in_entry) || std::ranges::any_of(value.attributes(), in_entry);
}

Value without_views(const Value& value) {
  using enum Value::Kind;
  if (!has_views(value)) return value;
  switch (value.kind()) {
    case tensor:
      return value.as<Tensor>().clone();
    case bytes:
      return Bytes(value.bytes());
    case bytearray:
      return Value::bytearray(Bytes(value.bytes()));
    case dict:
      return Value::dict(entries_without_views(value.entries()));
    case ordered_dict:
      return Value::ordered_dict(entries_without_views(value.entries()),
                                 entries_without_views(value.attributes()));
    default:
      auto body = detail::make_ref<detail::SequenceBody>(std::vector<Value>());
      body->tag = ValueAccess::tag(value);
      for (const Value& item : value.items()) body->items.push_back(without_views(item));
      return ValueAccess::make(value.kind(), detail::Ref<const detail::Counted>::adopt(body.leak()));
  }
}

}  // namespace tensorcall::core
