// Checks that Python can read a string as text.
#pragma once

#include <string>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {

// Lone surrogates pass, because Python's pickle writes and reads them.
bool is_utf8(ByteSpan text) noexcept;
// Without those, which readers in other languages refuse.
bool is_readable(std::string_view text) noexcept;
// The text itself if it is readable, and otherwise with '?' for all but ASCII.
std::string readable(std::string text);

}  // namespace tensorcall::serde
