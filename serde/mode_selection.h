// Which mode suits a message's values, and which modes can hold them at all.
#pragma once

#include <span>

#include <tensorcall/mode.h>
#include <tensorcall/value.h>

namespace tensorcall::serde {

inline bool is_payload(std::span<const Value> values) noexcept {
  return values.empty() || (values.size() == 1 && values[0].kind() == Value::Kind::bytes);
}

// Whether a message of this one value is best sent as a tensor zip.
bool suits_zip(const Value& value);

inline Mode choose_mode(std::span<const Value> values) {
  if (is_payload(values)) return Mode::payload_only;
  const bool one_container = values.size() == 1 && values[0].kind() >= Value::Kind::list;
  return one_container && suits_zip(values[0]) ? Mode::tensor_zip : Mode::pickle;
}

// Throws a SerializationError that says why the mode cannot hold the values, if it cannot.
void check_mode(Mode mode, std::span<const Value> values);

}  // namespace tensorcall::serde
