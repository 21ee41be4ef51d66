// Makes text from users and peers safe for a terminal, in the library and in its command. Thread-safe.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include <tensorcall/detail/export.h>

namespace tensorcall::detail {

// Writes control characters, those that reorder text, surrogates and bytes that are not UTF-8 as escapes,
// such as \x1b and \udc80. Line feeds and tabs stay. Escaping the result again changes nothing.
TENSORCALL_API std::string escaped(std::string_view text);

// The same on one line. A name of more than `most` bytes is cut, and followed by its length.
TENSORCALL_API std::string escaped_name(std::string_view name, std::size_t most = 1000);

}  // namespace tensorcall::detail
