// Checks that Python can read a string as text.
#pragma once

#include "serde/byte_io.h"

namespace tensorcall::serde {

// Lone surrogates pass, because Python's pickle writes and reads them.
bool is_utf8(ByteSpan text) noexcept;

}  // namespace tensorcall::serde
