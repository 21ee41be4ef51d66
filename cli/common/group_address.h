// The running group that a command is pointed at.
#pragma once

#include <string>

#include <tensorcall/options.h>

namespace tensorcall::cli {

struct Target {
  // HOST, HOST:PORT or PORT, as in MASTER_ADDR and MASTER_PORT, or the path of a rendezvous file.
  std::string address;
  // A rank on this machine, whose variables count instead of ours.
  int process = 0;
  // As in Options.
  std::string group;

  bool is_given() const noexcept { return !address.empty() || process != 0; }
  // The environment's, but for what the above say. Call it before any thread is started. Throws UsageError.
  Options options() const;
};

}  // namespace tensorcall::cli
