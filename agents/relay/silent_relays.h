// The members that have lately not answered this one's ping. A firewall between two members would otherwise
// cost each relayed value the same wait. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>

#include "core/os/clock.h"

namespace tensorcall::agents::relay {

class SilentRelays {
 public:
  void add(std::uint64_t incarnation) {
    const core::Time now = core::Clock::now();
    const std::lock_guard lock(mutex_);
    std::erase_if(until_, [&](const auto& each) { return each.second <= now; });
    until_.emplace(incarnation, now + kRemembered);
  }

  bool contains(std::uint64_t incarnation) {
    const std::lock_guard lock(mutex_);
    const auto found = until_.find(incarnation);
    return found != until_.end() && core::Clock::now() < found->second;
  }

 private:
  static constexpr Duration kRemembered = std::chrono::seconds(30);

  std::mutex mutex_;
  std::map<std::uint64_t, core::Time> until_;
};

}  // namespace tensorcall::agents::relay
