// The functions that the library serves for itself and that never block. A call of one needs no credit,
// overtakes its caller's backlog, and runs however many of the user's handlers are blocked.
#pragma once

#include <string_view>

namespace tensorcall::detail {

inline constexpr std::string_view kInternalPrefix = "tensorcall:internal/";
// Its answer proves that the caller's earlier requests have arrived, so it alone overtakes none of them.
inline constexpr std::string_view kFlush = "tensorcall:internal/flush";

constexpr bool is_internal(std::string_view function) noexcept {
  return function.starts_with(kInternalPrefix);
}

}  // namespace tensorcall::detail
