// The arenas of one pool. Each new one is as large as all before it, so any amount of memory takes few.
// Thread-safe.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/error.h>

#include "core/memory/arena.h"

namespace tensorcall::core {

// `Kind` is Arena, or has its methods.
template <class Kind>
class ArenaSet {
 public:
  // Gets a capacity, in whole huge pages. Throws Error if the system refuses that much.
  using Make = std::function<std::shared_ptr<Kind>(std::size_t)>;

  struct Taken {
    std::shared_ptr<Kind> arena;
    Pages pages;
  };

  explicit ArenaSet(Make make) : make_(std::move(make)) {}

  // Null once it is closed. Throws Error if no arena can be made.
  Taken take(std::size_t size) {
    const std::lock_guard lock(mutex_);
    for (const Arena::Source source : {Arena::Source::resident, Arena::Source::fresh}) {
      for (const auto& arena : arenas_) {
        if (const Pages pages = arena->take(size, source); !pages.empty()) return {arena, pages};
      }
    }
    if (is_closed_) return {};
    const auto& arena = arenas_.emplace_back(grow(round_up(size, Mapping::kHugePage)));
    return {arena, arena->take(size, Arena::Source::fresh)};
  }

  // Frees the pages that have lain idle since the call before this one, and drops arenas that have no others.
  void trim() {
    const auto all = list();
    for (const auto& arena : all) arena->trim();
    const std::lock_guard lock(mutex_);
    std::erase_if(arenas_, [](const auto& arena) { return arena->is_spent(); });
  }

  // An arena then goes with the last of its pages.
  void close() {
    std::unique_lock lock(mutex_);
    is_closed_ = true;
    const auto all = std::exchange(arenas_, {});
    lock.unlock();
    for (const auto& arena : all) arena->close();
  }

  std::vector<std::shared_ptr<Kind>> list() const {
    const std::lock_guard lock(mutex_);
    return arenas_;
  }

 private:
  static constexpr std::size_t kSmallest = std::size_t{64} << 20;
  static constexpr std::size_t kLargestStep = std::size_t{64} << 30;

  // Untouched pages cost only addresses, but a limit on those may leave room for a smaller one.
  std::shared_ptr<Kind> grow(std::size_t needed) const {
    std::size_t wanted = 0;
    for (const auto& arena : arenas_) wanted += arena->is_spent() ? 0 : arena->capacity();
    for (wanted = std::clamp(wanted, kSmallest, kLargestStep); wanted > needed; wanted /= 2) {
      try {
        return make_(round_up(wanted, Mapping::kHugePage));
      } catch (const Error&) {
        continue;
      }
    }
    return make_(needed);
  }

  const Make make_;
  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<Kind>> arenas_;
  bool is_closed_ = false;
};

}  // namespace tensorcall::core
