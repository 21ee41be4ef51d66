// What the library does at fork(): the child lets go of its parent's sockets and shared memory. This is the
// library's only global state. Thread-safe.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include <tensorcall/detail/lineage.h>

namespace tensorcall::core {

using detail::Lineage;

// Tells whether an object may have a copy in another process. Unlike a Lineage, it tells the parent too.
class ForkWatch {
 public:
  ForkWatch() noexcept;

  // Whether any part of a fork has happened since the construction.
  bool saw_fork() const noexcept;

 private:
  std::uint64_t phase_;
};

// Returns what `open` does, which is a descriptor that every child closes, or -1 with errno set. Forks wait
// for `open`, so it must not block.
int open_close_on_fork(const std::function<int()>& open);
// The only way to close such a descriptor.
void close_and_forget(int fd) noexcept;

// While this lives, each child gets a copy-on-write view of a file in place of a shared mapping of it. The
// file need not stay open. The destructor takes no lock, and must run before the memory is unmapped.
class PrivateAfterFork {
 public:
  struct Entry;

  PrivateAfterFork(void* mapping, std::size_t size, int file);
  PrivateAfterFork(const PrivateAfterFork&) = delete;
  PrivateAfterFork& operator=(const PrivateAfterFork&) = delete;
  ~PrivateAfterFork();

 private:
  Lineage lineage_;
  Entry* entry_;
};

}  // namespace tensorcall::core
