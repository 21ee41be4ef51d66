// Control messages to bytes and back. Large ones are compressed, since the entries of a roster are much
// alike. Any thread may call it.
#pragma once

#include <string>
#include <string_view>

#include "serde/control_types.h"

namespace tensorcall::agents {

std::string encode_control(const wire::Control& message);
// Throws SerializationError.
wire::Control decode_control(std::string_view bytes);

}  // namespace tensorcall::agents
