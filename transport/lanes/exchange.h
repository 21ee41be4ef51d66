// What one connection shares with its lanes, which run on other threads. Thread-safe.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <string>

#include "core/os/clock.h"
#include "transport/lanes/arrivals.h"
#include "transport/lanes/departures.h"

namespace tensorcall::transport::lanes {

class Exchange {
 public:
  // For lanes.

  // Asks for the connection's `flush` and `receive`.
  void tell() {
    std::unique_lock lock(mutex_);
    has_news_ = true;
    const Connection::Waker waker = std::exchange(waker_, nullptr);
    lock.unlock();
    if (waker) waker();
  }
  // The connection hears of a long frame only now and then, to know that it is moving.
  void count(std::atomic<std::uint64_t>& total, const Message& stripe, bool ends_frame) {
    total += sizeof stripe + stripe.size;
    const core::Time now = core::coarse_now();
    if (!ends_frame && now < next_report_.load(std::memory_order_relaxed)) return;
    next_report_.store(now + std::chrono::milliseconds(100), std::memory_order_relaxed);
    tell();
  }
  void fail(std::string reason) {
    if (const std::lock_guard lock(mutex_); !failure_) failure_ = std::move(reason);
  }

  // For the connection.

  bool arm(const Connection::Waker& waker) {
    const std::lock_guard lock(mutex_);
    if (!waker_) waker_ = waker;
    return has_news_;
  }
  bool take_news() noexcept { return has_news_.load(std::memory_order_relaxed) && has_news_.exchange(false); }
  std::optional<std::string> failure() {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  Departures departures;
  Arrivals arrivals;
  // Of stripes on lanes.
  std::atomic<std::uint64_t> sent{0};
  std::atomic<std::uint64_t> received{0};

 private:
  std::mutex mutex_;
  Connection::Waker waker_;
  std::optional<std::string> failure_;
  std::atomic<bool> has_news_{false};
  std::atomic<core::Time> next_report_{};
};

}  // namespace tensorcall::transport::lanes
