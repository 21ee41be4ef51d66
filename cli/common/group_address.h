// The running group that a command is pointed at.
#pragma once

#include <optional>
#include <string>

#include <tensorcall/options.h>

namespace tensorcall::cli {

struct Target {
  // HOST, HOST:PORT or PORT, as in MASTER_ADDR and MASTER_PORT, or the path of a rendezvous file.
  std::string address;
  // A rank on this machine, or a `tensorcall run`, whose variables count instead of ours.
  int process = 0;
  // As in Options.
  std::string group;
  // The options of the job that `find_job` has taken, which may have ended since.
  std::optional<Options> found;

  bool is_given() const noexcept { return !address.empty() || process != 0; }
  // If nothing is given, takes the one job that `tensorcall run` has started for this user, and that agrees
  // with the environment and any `job_id`. If there are several, it lists them and returns false.
  bool find_job(const std::string& job_id = {});
  // The same, but it throws UsageError after that list.
  void require_one_job(const std::string& job_id = {});
  // The environment's, but for what the above say. Call it before any thread is started. Throws UsageError.
  Options options() const;
};

}  // namespace tensorcall::cli
