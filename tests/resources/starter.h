// The exit statuses of starter.cpp.
#pragma once

#include <cstdint>

namespace tensorcall::test {

// Apart from those with which a sanitizer exits.
enum class Stage : std::uint8_t { construction = 100, join, calls, shutdown, end };

}  // namespace tensorcall::test
