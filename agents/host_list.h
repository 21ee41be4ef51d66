// Slurm's compressed lists of hosts, such as "dev[7-10]", "a[01-03,7]b,c" or "rack[1-2]n[1-4]".
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace tensorcall::agents {

// Nothing if the list is malformed as far as the end of its first name.
std::optional<std::string> first_host(std::string_view list);

}  // namespace tensorcall::agents
