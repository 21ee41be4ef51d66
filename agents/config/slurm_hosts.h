// Slurm's compressed lists of hosts, such as "dev[7-10]", "a[01-03,7]b,c" or "rack[1-2]n[1-4]".
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace tensorcall::agents {

// In the list's order. Empty if the list is malformed.
std::vector<std::string> hosts_in(std::string_view list);

}  // namespace tensorcall::agents
