// Checks an agent's options, and fills in what was left open.
#pragma once

#include <string>
#include <string_view>

#include <tensorcall/options.h>

namespace tensorcall::agents {

inline constexpr int kMaxWorldSize = 65536;

// Throws a UsageError that names the option and what it may be.
Options checked(Options options);
// The same for a client or an observer, which has no place in its group.
Options checked_for_outsider(Options options);
// Throws UsageError.
void require_valid(const Retry& retry);

// Whether rank 0 publishes where it is, in a file or in the caller's store. If not, it is at master_addr.
inline bool meets_through_store(const Options& options) {
  return options.store || !options.rendezvous_file.empty();
}

// The purpose keeps a rank that is looking for rank 0 from mistaking another listener of the group for it.
inline std::string group_id(const std::string& purpose, const Options& options) {
  return purpose + " " + std::to_string(options.master_port) + " " + options.job_id + "\n" + options.group;
}

// Without the white space that editors and shells leave around a setting.
std::string_view trimmed(std::string_view text);

}  // namespace tensorcall::agents
