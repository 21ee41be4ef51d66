// Sleeping on a word. std::atomic::wait would do, but it has no timeout, and it yields before it sleeps,
// which beside a busy thread gives away a whole time slice.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

#include "core/os/clock.h"

namespace tensorcall::core {

// Whether the word lies in memory that other processes have too.
enum class Futex : std::uint8_t { shared = 0, own = FUTEX_PRIVATE_FLAG };

// Sleeps if the word is `expected`, and may wake for no reason. Returns false if the deadline has passed.
inline bool futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, Time deadline = kNever,
                       Futex kind = Futex::own) noexcept {
  const timespec until = to_timespec(deadline.time_since_epoch());
  return ::syscall(SYS_futex, &word, FUTEX_WAIT_BITSET | static_cast<int>(kind), expected,
                   deadline == kNever ? nullptr : &until, nullptr, FUTEX_BITSET_MATCH_ANY) == 0 ||
         errno != ETIMEDOUT;
}

inline void futex_wake(std::atomic<std::uint32_t>& word, int sleepers, Futex kind = Futex::own) noexcept {
  ::syscall(SYS_futex, &word, FUTEX_WAKE | static_cast<int>(kind), sleepers);
}

// For a thread that spins on a word before it sleeps on it.
inline void relax_cpu() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace tensorcall::core
