// Runs this program again, as a scenario's server or as one of its clients. The child ends with this object,
// or with this process.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace tensorcall::bench {

class ChildProcess {
 public:
  // Waits until the child has called `announce`. Throws if it exits first. `wrapper` is a command, such as a
  // profiler, that runs the program in its own process.
  explicit ChildProcess(const std::vector<std::string>& arguments, std::vector<std::string> wrapper = {});
  ChildProcess(const ChildProcess&) = delete;
  ChildProcess& operator=(const ChildProcess&) = delete;
  ~ChildProcess();

  pid_t pid() const { return pid_; }
  const std::string& address() const { return address_; }
  bool has_exited() const;

 private:
  void end() const;

  pid_t pid_ = 0;
  std::string address_;
};

}  // namespace tensorcall::bench
