// The system's limits on this process, beside what an agent needs.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/options.h>

namespace tensorcall::cli {

struct SystemLimit {
  std::string name;
  // Unset if there is none.
  std::optional<std::uint64_t> value;
  std::uint64_t needed = 0;
  bool is_bytes = false;
  // What happens if it is too low, and what to do then.
  std::string harm;
  std::string remedy;

  bool bites() const noexcept { return value && *value < needed; }
};

std::vector<SystemLimit> system_limits(const Options& options);

}  // namespace tensorcall::cli
