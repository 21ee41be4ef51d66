// Starts the ranks of a job on this machine, and stops them together. Call it from a program's only thread:
// it takes over signals and waits for every child process.
#pragma once

#include <string>
#include <vector>

namespace tensorcall::cli {

struct Job {
  int ranks = 1;
  // The program, looked up in PATH, and its arguments.
  std::vector<std::string> command;
  // MASTER_PORT. 0 means the environment's, or else a free one.
  int port = 0;
  // Whether each line of output starts with its rank.
  bool label = false;
  // Whether the ranks get TENSORCALL_ELASTIC=1.
  bool elastic = false;
  // How often each rank is started again after a failure, which only an elastic group can take.
  int max_restarts = 0;
  // Whether `top`, `doctor` and `call` find it.
  bool is_listed = false;
};

// Runs the job to its end. Returns 0 if every rank succeeded, and otherwise the status a shell would give
// for the first failure that no restart follows, or for the signal that stopped the job. Throws
// std::system_error if the system refuses something that the launcher itself needs.
int launch(const Job& job);

}  // namespace tensorcall::cli
