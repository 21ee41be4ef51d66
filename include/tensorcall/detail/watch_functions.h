// Internal functions whose answer waits for an event that may never come. `shutdown` does not wait for their
// calls, which fail as the agent leaves.
#pragma once

#include <string_view>

namespace tensorcall::detail {

inline constexpr std::string_view kWatchPrefix = "tensorcall:internal/watch/";

constexpr bool is_watch(std::string_view function) noexcept { return function.starts_with(kWatchPrefix); }

}  // namespace tensorcall::detail
