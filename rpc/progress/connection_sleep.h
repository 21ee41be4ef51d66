// One thread's sleeps on a connection: on its futex if it has one, and otherwise on its descriptor. Meanwhile
// the connection wakes no worker. All calls but `sleep` need the lock that guards the connection.
#pragma once

#include <cstdint>

#include "rpc/progress/polled_connection.h"

namespace tensorcall::rpc {

class ConnectionSleep {
 public:
  enum class End : std::uint8_t { timeout, woken, descriptor_ready };

  ConnectionSleep() = default;
  ConnectionSleep(const ConnectionSleep&) = delete;
  ConnectionSleep& operator=(const ConnectionSleep&) = delete;
  ~ConnectionSleep() { give_back_alarm(); }

  bool is_on() const noexcept { return is_on_; }

  // Returns false if the connection has work already. If the sleep is on afterwards, `sleep` and `end` must
  // follow. It is not if there is nothing to sleep on, or no descriptor left.
  [[gnu::noinline]] bool begin(PolledConnection& connection);
  [[gnu::noinline]] End sleep(core::Time until) noexcept;
  [[gnu::noinline]] void end() noexcept;
  // For when the next sleep is not about to follow. It needs no lock.
  void give_back_alarm() noexcept {
    if (alarm_) poller_->give_back(std::move(alarm_));
  }

  // These are for other threads, while it is on. The first follows any use of the connection.
  [[gnu::noinline]] void keep_armed(PolledConnection& connection);
  [[gnu::noinline]] void wake() noexcept;

 private:
  bool is_on_ = false;
  // It sleeps for as long as the word has this value.
  Connection::WakeWord word_;
  std::uint32_t value_ = 0;
  // Without a word: what it polls, and an eventfd that it keeps for the next sleep.
  Connection::Wakeup awaited_;
  core::Descriptor alarm_;
  std::shared_ptr<Poller> poller_;
  bool was_woken_ = false;
};

}  // namespace tensorcall::rpc
