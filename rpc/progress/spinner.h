// How a thread passes the time between two empty polls. Spinning is only worth it on a core that nobody else
// wants, and the one way to find that out is to offer the core and see how long it takes to get it back.
#pragma once

#include "core/os/clock.h"

namespace tensorcall::rpc {

inline void relax_cpu() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Covers one wait on one thread.
class Spinner {
 public:
  explicit Spinner(core::Time now) noexcept : last_offer_(now), next_yield_(now + kYieldEvery) {}

  // After a poll that found something. A long transfer offers its core too, since a thread that has woken for
  // a small call would otherwise wait out a whole time slice.
  void restart(core::Time now) noexcept;
  // How often to poll between two pauses. A pause and a look at the clock cost several polls, and a message
  // that arrives during them waits.
  static int polls_per_pause() noexcept;
  // Returns false if the thread should sleep instead of polling again.
  bool pause(core::Time now) noexcept;

 private:
  static constexpr Duration kYieldEvery = std::chrono::microseconds(20);

  void offer_core(core::Time now) noexcept;

  core::Time last_offer_;
  core::Time next_yield_;
};

}  // namespace tensorcall::rpc
