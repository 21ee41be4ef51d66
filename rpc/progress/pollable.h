// Something that the agent's threads poll, such as a link. Any number of them may call it at once.
#pragma once

#include <cstdint>

#include "core/os/clock.h"

namespace tensorcall::rpc {

class ConnectionSleep;

class Pollable {
 public:
  enum class Cause : std::uint8_t {
    // Its owner is spinning, and will be back. Only such a turn may be skipped.
    spinning,
    woken,
    // The descriptor raises no further event for what it has now.
    descriptor_ready,
    // The same, and the end of the stream is among that.
    hung_up,
  };
  // The last of these that a poll came across.
  enum class Found : std::uint8_t { nothing, replies, requests, bulk };

  virtual ~Pollable() = default;

  virtual Found poll(Cause cause) noexcept = 0;

  // A worker offers to own it, which means to poll it without any wake-up until `release`. Returns whether
  // that is accepted. A worker that attends to it anyway has nothing to lose by it.
  virtual bool acquire(bool /*is_spinning*/) noexcept { return false; }
  // `was_silent` says that the worker has spun on it in vain.
  virtual void release(bool /*was_silent*/) noexcept {}
  // For how long after its last traffic the owner should poll it.
  virtual Duration spin_budget() const noexcept { return Duration::zero(); }

  // Whether polling it takes no system call.
  virtual bool is_in_memory() const noexcept { return false; }
  // A worker owns it asleep, unless it has another owner, and then polls it. `is_acquired` says whether that
  // worker has acquired it, both before and after.
  virtual Found sleep_on(ConnectionSleep& /*sleep*/, core::Time /*until*/, bool& /*is_acquired*/) noexcept {
    return Found::nothing;
  }

  // Follows Poller::add_to_tick. Returns whether it wants the next tick too.
  virtual bool on_tick(core::Time /*now*/) noexcept { return false; }
};

}  // namespace tensorcall::rpc
