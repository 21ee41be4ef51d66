// Requests that wait in a connection for more to join them. One write for many costs little more than a write
// for one. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

#include "core/os/clock.h"

namespace tensorcall::rpc {

class WriteBatch {
 public:
  bool empty() const noexcept { return held_ == 0; }

  // Only while the peer has more to do meanwhile than is held back.
  bool may_grow(std::size_t calls_in_flight) const noexcept {
    return calls_in_flight >= held_ + std::max(held_ + 1, kFewestAhead) && last_request_ >= barred_until_;
  }

  // One that is not held takes the others along.
  void on_request(bool is_held, core::Time now) noexcept {
    if (empty()) began_ = now;
    held_ = is_held ? held_ + 1 : 0;
    last_request_ = now;
  }

  // For one that is not empty. A caller that computes between its calls and their results wants the peer to
  // work meanwhile. One long hold may be the kernel's doing.
  void on_flush(core::Time now) noexcept {
    const bool is_late = now - began_ > kLongestHold;
    if (std::exchange(was_late_, is_late) && is_late) barred_until_ = now + kBar;
    held_ = 0;
  }

 private:
  static constexpr std::size_t kFewestAhead = 4;
  static constexpr Duration kLongestHold = std::chrono::microseconds(200);
  static constexpr Duration kBar = std::chrono::milliseconds(20);

  std::size_t held_ = 0;
  bool was_late_ = false;
  core::Time began_;
  core::Time last_request_;
  core::Time barred_until_;
};

}  // namespace tensorcall::rpc
