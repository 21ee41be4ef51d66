// What the library does about fork(). A child has a copy of every object but none of the threads that serve
// them, so it must leave alone what its parent made. Any thread may use these.
#pragma once

#include <atomic>
#include <cstdint>

namespace tensorcall::core {

// Tells the process that made an object from the children that inherit it.
class Lineage {
 public:
  Lineage();

  // Whether this process was forked after the construction.
  // Relaxed: the count changes only in a new child, before that has a second thread.
  bool forked() const noexcept { return forks_.load(std::memory_order_relaxed) != born_; }
  // Throws UsageError if it was.
  void require_own_process() const {
    if (forked()) [[unlikely]]
      throw_forked();
  }

 private:
  [[noreturn]] static void throw_forked();

  // How many forks lie between the first process that used the library and this one.
  static constinit std::atomic<std::uint32_t> forks_;

  std::uint32_t born_;
};

}  // namespace tensorcall::core
