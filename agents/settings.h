// Checks an agent's options, and fills in what was left open.
#pragma once

#include <string>
#include <string_view>

#include <tensorcall/options.h>

namespace tensorcall::agents {

// Throws a UsageError that names the option and what it may be.
Options checked(Options options);

// Where to listen: on loopback alone if the whole group must be on this machine, and else everywhere.
std::string listen_host(const Options& options);

// Without the white space that editors and shells leave around a setting.
std::string_view trimmed(std::string_view text);

}  // namespace tensorcall::agents
