// What idle workers sleep in: one epoll set with every armed connection, a bell and the tick. Each event
// wakes one worker, and the one that went to sleep last. Thread-safe.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/os/brief_mutex.h"
#include "core/os/system.h"
#include "rpc/progress/pollable.h"

namespace tensorcall::rpc {

class Poller {
 public:
  using Token = std::uint64_t;

  struct Event {
    enum class Kind : std::uint8_t { timeout, bell, tick, descriptor };

    Kind kind = Kind::timeout;
    // What is to be polled, if anything.
    std::shared_ptr<Pollable> source;
    Pollable::Cause cause = Pollable::Cause::woken;
  };

  Poller();

  // A token is never reused, so a stale one is harmless.
  Token add(std::weak_ptr<Pollable> source);
  void remove(Token token) noexcept;
  // epoll_ctl, on behalf of a source. The events are edge-triggered.
  void control(int operation, int descriptor, std::uint32_t events, Token token);
  // Has the source polled soon.
  [[gnu::noinline]] void wake(Token token);
  // Wakes one worker, now or when the next goes to sleep. Two rings close together may count as one.
  void ring() noexcept;
  Event wait(Duration timeout);

  [[gnu::noinline]] void start_ticking() noexcept;
  [[gnu::noinline]] void add_to_tick(Token token);
  // Returns true if the calling thread is to do the next tick's work now. The timer then starts over, so it
  // wakes nobody for as long as a running thread keeps asking.
  bool takes_tick(core::Time now) noexcept {
    return now >= earliest_tick_.load(std::memory_order_relaxed) && restart_timer(now);
  }
  // Passes a tick on to the sources that have asked for it.
  void tick_sources(core::Time now);
  void stop_ticking_unless_wanted() noexcept;

  // Eventfds, by which other threads wake a caller that blocks on its own connection. They are kept for
  // reuse, so they must come back unsignalled. The result is empty if the process has no descriptor left.
  core::Descriptor take_alarm() noexcept;
  void give_back(core::Descriptor alarm);
  // About once a second.
  void trim() noexcept;

 private:
  std::shared_ptr<Pollable> find(Token token);
  [[gnu::noinline]] bool restart_timer(core::Time now) noexcept;
  void set_ticking(bool is_on) noexcept;
  void set_timer(Duration period) noexcept;

  core::Descriptor epoll_;
  core::Descriptor bell_;
  core::Descriptor tick_;

  // It is written under the lock, and is kNever unless the timer runs.
  std::atomic<core::Time> earliest_tick_{core::kNever};

  alignas(128) core::BriefMutex mutex_;
  std::unordered_map<Token, std::weak_ptr<Pollable>> sources_;
  Token last_token_;
  std::deque<Token> woken_;
  std::vector<Token> ticked_;
  std::vector<core::Descriptor> alarms_;
};

}  // namespace tensorcall::rpc
