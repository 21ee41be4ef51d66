// A forked child for tests, and a line on which it and its parent take turns.
#pragma once

#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <functional>
#include <stdexcept>
#include <string>
#include <utility>

#include <gtest/gtest.h>

namespace tensorcall::test {

// The current one does not count.
inline int running_threads() {
  int count = -1;
  for (const auto& thread : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string line;
    std::getline(std::ifstream(thread.path() / "stat"), line);
    count += line.empty() || line.find(") S ") != std::string::npos ? 0 : 1;
  }
  return count;
}

// GCC 12's AddressSanitizer does not take its allocator's locks for a fork, so a child hangs on any that
// another thread held. A thread that sleeps holds none. If some never sleep, the child must not allocate.
inline pid_t fork_safely() {
#ifdef __SANITIZE_ADDRESS__
  for (int tries = 0; tries != 100 && running_threads() != 0; ++tries) ::usleep(1000);
#endif
  return ::fork();
}

class Child {
 public:
  // Runs `work` in the child. An expectation that fails there, an exception or a hang makes `wait` false.
  explicit Child(const std::function<void(Child&)>& work) {
    std::array<int, 2> ends{};
    if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0 || std::fflush(nullptr) != 0 ||
        (id_ = fork_safely()) < 0) {
      throw std::runtime_error("cannot start a child");
    }
    line_ = ends[id_ == 0 ? 0 : 1];
    ::close(ends[id_ == 0 ? 1 : 0]);
    if (id_ != 0) return;
    ::alarm(30);
    EXPECT_NO_THROW(work(*this));
    std::fflush(nullptr);
    ::_exit(testing::Test::HasFailure() ? 1 : 0);
  }
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child() {
    kill();
    ::close(line_);
  }

  // From either side. `await` is false if the other side is gone.
  void signal() const { ::send(line_, "!", 1, MSG_NOSIGNAL); }
  bool await() const {
    char byte = 0;
    return ::recv(line_, &byte, 1, 0) == 1;
  }

  testing::AssertionResult wait() {
    int status = -1;
    if (id_ != 0) ::waitpid(std::exchange(id_, 0), &status, 0);
    return testing::AssertionResult(status == 0) << "the child's wait status is " << status;
  }
  void kill() {
    if (id_ != 0) ::kill(id_, SIGKILL);
    wait();
  }

 private:
  pid_t id_ = 0;
  int line_ = -1;
};

// Allocates nothing: after a fork, AddressSanitizer's allocator may be locked by a thread that is gone.
inline int count_sockets() {
  int count = 0;
  for (int fd = 0; fd < 1024; ++fd) {
    int type = 0;
    socklen_t size = sizeof type;
    count += ::getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 ? 1 : 0;
  }
  return count;
}

}  // namespace tensorcall::test
