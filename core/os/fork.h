// What the library does at fork(): the child lets go of its parent's sockets and shared memory. Thread-safe.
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

// While this lives, the process that made it calls one function before each of its forks and the other after
// it. The destructor waits for a fork that is under way.
class ForkHook {
 public:
  explicit ForkHook(std::function<void()> before, std::function<void()> after = {});
  ForkHook(const ForkHook&) = delete;
  ForkHook& operator=(const ForkHook&) = delete;
  ~ForkHook();

  const std::function<void()> before;
  const std::function<void()> after;
};

// A copy-on-write view of a file with no access, which therefore does not count as committed memory. Returns
// what mmap does.
void* map_spare(int file, std::size_t size) noexcept;
// Makes it writable and moves it over a mapping. Returns whether that worked.
bool move_spare(void* spare, void* mapping, std::size_t size) noexcept;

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
