// Starts and counts a scheduler's threads. Every call needs that scheduler's lock.
//
// Any task may block, and a new thread may not be had. So a task starts only while other threads are free,
// which keep replies, deadlines and heartbeats going.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "core/os/brief_mutex.h"

namespace tensorcall::rpc {

class ThreadPool {
 public:
  using Lock = std::unique_lock<core::BriefMutex>;
  using Handle = std::list<std::thread>::iterator;
  // Returns what a new thread runs. That ends with `exit`.
  using MakeBody = std::function<std::function<void()>(Handle)>;

  // A handler leaves one more thread free than other tasks do, since it may be waiting for a continuation.
  static constexpr std::size_t kSparesForHandler = 2;
  static constexpr std::size_t kSparesForOthers = 1;

  ThreadPool(std::size_t most, MakeBody make_body) : most_(most), make_body_(std::move(make_body)) {}

  // Those that are in no task.
  std::size_t free() const noexcept { return threads_.size() - occupied_; }
  void occupy() noexcept { ++occupied_; }
  void vacate() noexcept { --occupied_; }
  // Free ones that poll their own connections, and so miss what comes on any other.
  void add_pollers(int count) noexcept { pollers_ += count; }
  // Whether so many are free beside the current one, and one of those is left to the poller.
  bool has_spares(std::size_t others) const noexcept { return free() > std::max(others, pollers_ + 1); }
  // Enough are kept for one handler at a time in any shortage.
  bool has_surplus() const noexcept { return free() > pollers_ + kSparesForHandler + 1; }

  // Returns false if the system's limit or this pool's is met.
  bool start_thread() noexcept;
  // Lets go of the lock.
  void exit(Handle thread, Lock& lock);
  // Waits for all threads but the current one, which cannot wait for itself.
  void await_exits(bool is_on_own_thread, Lock& lock);

 private:
  // These two come first, and so share a cache line with the scheduler's lock.
  std::size_t occupied_ = 0;
  std::size_t pollers_ = 0;
  std::list<std::thread> threads_;
  const std::size_t most_;
  const MakeBody make_body_;
  std::list<std::thread> exited_;
  std::condition_variable_any thread_exited_;
};

}  // namespace tensorcall::rpc
