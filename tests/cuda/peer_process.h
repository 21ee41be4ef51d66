// Another run of this program, which takes one seat in a group after another. A real context takes about a
// second to make, so tests share these where they can.
#pragma once

#include "tests/cuda/rank.h"

namespace tensorcall::test {

class PeerProcess {
 public:
  static constexpr std::string_view kFlag = "--peer";
  // What `main` does when it is given that flag.
  static int run();

  // `variables` are added to those of this process.
  explicit PeerProcess(const Variables& variables = {});
  PeerProcess(const PeerProcess&) = delete;
  PeerProcess& operator=(const PeerProcess&) = delete;
  // Expects a process that was not killed to exit with success.
  ~PeerProcess();

  // The process joins, and serves until the group shuts down.
  void take(const Seat& seat) const;
  // Waits until its agent is destroyed. False if it died instead.
  bool await_leaving() const;

  bool is_alive() const { return id_ != 0; }
  void stop() const;
  void resume() const;
  void kill();

 private:
  pid_t id_ = 0;
  int line_ = -1;
};

}  // namespace tensorcall::test
