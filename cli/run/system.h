// What the launcher needs around system calls: errors as exceptions, and an owner for descriptors. The
// command uses the public library alone, which exports neither.
#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>

namespace tensorcall::cli {

// Returns a system call's result, or throws "`failure`: reason" if it is negative.
template <class Result>
Result check(Result result, const char* failure) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), failure);
  return result;
}

class Descriptor {
 public:
  explicit Descriptor(int fd) noexcept : fd_(fd) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(fd_); }

  int get() const noexcept { return fd_; }

 private:
  int fd_;
};

}  // namespace tensorcall::cli
