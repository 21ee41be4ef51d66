// Runs this program again as a scenario's server. The server ends with this object, or with this process.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <string>

namespace tensorcall::bench {

class ServerProcess {
 public:
  // Waits until the server has announced its address. Throws if it exits first.
  ServerProcess(const std::string& scenario, std::size_t bytes);
  ServerProcess(const ServerProcess&) = delete;
  ServerProcess& operator=(const ServerProcess&) = delete;
  ~ServerProcess();

  pid_t pid() const { return pid_; }
  const std::string& address() const { return address_; }

 private:
  void end() const;

  pid_t pid_ = 0;
  std::string address_;
};

}  // namespace tensorcall::bench
