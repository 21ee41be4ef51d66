#include "transport/cuda/memory/event_poller.h"

#include <pthread.h>
#include <sys/prctl.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "core/os/clock.h"

namespace tensorcall::transport::cuda {
namespace {

using namespace std::chrono_literals;

constexpr Duration kShortestPause = 20us;
constexpr Duration kLongestPause = 1ms;
constexpr Duration kLinger = 1s;

class Watcher {
 public:
  void add(std::function<bool()> is_done) {
    const std::lock_guard lock(mutex_);
    added_.push_back(std::move(is_done));
    if (running_) return has_added_.notify_one();
    try {
      // Tensors outlive every agent, so nobody could join it.
      std::thread([this] { run(); }).detach();
      running_ = true;
    } catch (const std::system_error&) {
      // The next one tries again.
    }
  }

 private:
  void run() {
    ::pthread_setname_np(::pthread_self(), "tc-cuda");
    // The default would add 50 µs to each pause.
    ::prctl(PR_SET_TIMERSLACK, 1000UL);
    std::list<std::function<bool()>> watched;
    core::Time newest;
    std::unique_lock lock(mutex_);
    while (!watched.empty() || !added_.empty()) {
      const core::Time start = core::Clock::now();
      if (!added_.empty()) newest = start;
      watched.splice(watched.end(), added_);
      lock.unlock();
      std::list<std::function<bool()>> done;
      for (auto each = watched.begin(); each != watched.end();) {
        if (const auto it = each++; (*it)()) done.splice(done.end(), watched, it);
      }
      // The delay stays a small part of the wait, and asking a small part of this thread's time.
      const Duration pause =
          std::max(std::clamp<Duration>((start - newest) / 8, kShortestPause, kLongestPause),
                   2 * (core::Clock::now() - start));
      done.clear();
      lock.lock();
      has_added_.wait_for(lock, watched.empty() ? kLinger : pause, [&] { return !added_.empty(); });
    }
    running_ = false;
  }

  std::mutex mutex_;
  std::condition_variable has_added_;
  std::list<std::function<bool()>> added_;
  bool running_ = false;
};

// They are never destroyed, since their threads may run while the process exits.
std::array<Watcher, 2>& watchers() {
  static auto* const kWatchers = new std::array<Watcher, 2>;
  return *kWatchers;
}

}  // namespace

void watch(std::function<bool()> is_done) noexcept { watchers()[0].add(std::move(is_done)); }

void watch_and_free(std::function<bool()> is_done) noexcept { watchers()[1].add(std::move(is_done)); }

void free_elsewhere(std::shared_ptr<const void> memory) noexcept {
  watch_and_free([memory = std::move(memory)] { return true; });
}

}  // namespace tensorcall::transport::cuda
