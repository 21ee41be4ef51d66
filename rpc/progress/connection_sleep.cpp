#include "rpc/progress/connection_sleep.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cassert>
#include <climits>

#include "core/os/futex.h"

namespace tensorcall::rpc {

// The word is set first, so that whatever comes after the connection is armed clears it.
[[gnu::hot]] bool ConnectionSleep::begin(PolledConnection& connection) {
  assert(!is_on_);
  word_ = connection.wake_word();
  if (word_) word_->store(value_ = connection.next_sleep());
  awaited_ = connection.arm_for_sleeper();
  if (!word_ && !alarm_ && !awaited_.now && awaited_.descriptor >= 0) {
    poller_ = connection.poller();
    alarm_ = poller_->take_alarm();
  }
  is_on_ = !awaited_.now && (word_ || alarm_);
  if (!is_on_) end();
  return !awaited_.now;
}

[[gnu::hot]] ConnectionSleep::End ConnectionSleep::sleep(core::Time until) noexcept {
  if (word_) return core::futex_wait(*word_, value_, until, core::Futex::shared) ? End::woken : End::timeout;
  const int events = (awaited_.readable ? POLLIN : 0) | (awaited_.writable ? POLLOUT : 0);
  std::array<pollfd, 2> descriptors{
      {{awaited_.descriptor, static_cast<short>(events)}, {alarm_.get(), POLLIN}}};
  timespec timeout{};
  if (until != core::kNever)
    timeout = core::to_timespec(std::max(until - core::Clock::now(), Duration::zero()));
  if (::ppoll(descriptors.data(), descriptors.size(), until == core::kNever ? nullptr : &timeout, nullptr) <=
      0)
    return End::timeout;
  return descriptors[0].revents != 0 ? End::descriptor_ready : End::woken;
}

// The word may be another sleeper's by now.
[[gnu::hot]] void ConnectionSleep::end() noexcept {
  is_on_ = false;
  if (std::uint32_t own = value_; word_) word_->compare_exchange_strong(own, 0);
  if (eventfd_t ignored = 0; std::exchange(was_woken_, false) && alarm_)
    ::eventfd_read(alarm_.get(), &ignored);
}

[[gnu::hot]] void ConnectionSleep::keep_armed(PolledConnection& connection) {
  const Connection::Wakeup wakeup = connection.arm_for_sleeper();
  if (wakeup.now || (wakeup.readable && !awaited_.readable) || (wakeup.writable && !awaited_.writable))
    wake();
}

void ConnectionSleep::wake() noexcept {
  assert(is_on_);
  if (std::exchange(was_woken_, true)) return;
  if (word_) {
    word_->store(0);
    core::futex_wake(*word_, INT_MAX, core::Futex::shared);
  } else {
    ::eventfd_write(alarm_.get(), 1);
  }
}

}  // namespace tensorcall::rpc
