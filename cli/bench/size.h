// Byte counts as people write them. Every unit is a power of 1024.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace tensorcall::cli {

// Reads "8", "4K", "4kb" or "1MiB". Throws std::invalid_argument, with a message for the user.
std::size_t parse_size(std::string_view text);

// In the largest unit that divides it, such as "4 KiB".
std::string format_size(std::size_t bytes);

}  // namespace tensorcall::cli
