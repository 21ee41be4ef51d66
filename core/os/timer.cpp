#include "core/os/timer.h"

#include <sys/timerfd.h>
#include <unistd.h>

#include <algorithm>

namespace tensorcall::core {

Timer::Timer(EventLoop& loop, EventLoop::Callback callback)
    : loop_(loop),
      timer_(check(::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC), "cannot create a timer")) {
  // Waits, because a destructor on the loop's thread would otherwise come first.
  loop_.post_and_wait([&] {
    watch_ = loop_.watch(timer_.get(), EventLoop::Event::readable, [this, callback] {
      std::uint64_t expirations = 0;
      if (::read(timer_.get(), &expirations, sizeof expirations) > 0) callback();
    });
  });
}

Timer::~Timer() {
  loop_.post_and_wait([this] { loop_.cancel(watch_); });
}

void Timer::fire_at(Time time) noexcept {
  // Zero would stop the timer instead.
  const itimerspec setting{.it_value = to_timespec(std::max(time.time_since_epoch(), Duration(1)))};
  ::timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &setting, nullptr);
}

void Timer::fire_every(Duration period) noexcept {
  const itimerspec setting{.it_interval = to_timespec(period), .it_value = to_timespec(period)};
  ::timerfd_settime(timer_.get(), 0, &setting, nullptr);
}

void Timer::stop() noexcept { fire_every(Duration::zero()); }

}  // namespace tensorcall::core
