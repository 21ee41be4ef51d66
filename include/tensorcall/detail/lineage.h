// Tells the process that made an object from the children that inherit it. A child has a copy of every object
// but none of the threads that serve them, so it must leave alone what its parent made. Thread-safe.
#pragma once

#include <atomic>
#include <cstdint>

#include <tensorcall/detail/export.h>

namespace tensorcall::detail {

// Relaxed: it changes only in a new child, before that has a second thread.
TENSORCALL_API extern constinit std::atomic<std::uint32_t> fork_depth;

[[noreturn]] TENSORCALL_API void throw_forked();

class TENSORCALL_API Lineage {
 public:
  Lineage() noexcept : depth_(fork_depth.load(std::memory_order_relaxed)) {}

  // Whether this process was forked after the construction.
  bool forked() const noexcept { return fork_depth.load(std::memory_order_relaxed) != depth_; }
  // Throws UsageError if it was.
  void require_own_process() const {
    if (forked()) throw_forked();
  }

 private:
  std::uint32_t depth_;
};

}  // namespace tensorcall::detail
