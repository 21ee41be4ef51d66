// How the other commands find the jobs that `tensorcall run` has started on this machine.
//
// A launcher keeps its job's variables in a file that exists only in memory and has no path. It is reached
// through /proc/PID/fd, which the kernel opens to that user alone, and it goes with the launcher however that
// ends. So the token is never on a disk, and no record is ever stale.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace tensorcall::cli {

using Variables = std::map<std::string, std::string>;

// From a list of NAME=value that ends with null, such as `environ`.
Variables variables_in(const char* const* list);

struct JobRecord {
  int launcher = 0;
  // For showing only.
  std::string command;
  // All of rank 0's.
  Variables variables;

  // Returns a descriptor that keeps the record until it is closed, or -1 if the system does not allow one.
  static int publish(const std::string& command, const Variables& variables);
  // Empty unless that process is a launcher of this user's.
  static std::optional<JobRecord> of(int process);
  // This user's, even if that is root, in the order of their process ids.
  static std::vector<JobRecord> all();
};

}  // namespace tensorcall::cli
