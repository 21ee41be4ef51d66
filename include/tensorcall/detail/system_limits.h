// What the system lets this process have. Thread-safe.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <tensorcall/detail/export.h>

namespace tensorcall::detail {

// The lowest among this process's control groups and their ancestors, if any has one.
TENSORCALL_API std::optional<std::uint64_t> cgroup_limit(const std::string& controller,
                                                         const std::string& version_1_file);

// In bytes: the machine's memory, or the control group's limit if that is lower.
TENSORCALL_API std::uint64_t memory_limit();

}  // namespace tensorcall::detail
