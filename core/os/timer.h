// A timer that any thread can set without waking another. It fires on the event loop.
#pragma once

#include "core/os/clock.h"
#include "core/os/event_loop.h"
#include "core/os/system.h"

namespace tensorcall::core {

class Timer {
 public:
  Timer(EventLoop& loop, EventLoop::Callback callback);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  // Each replaces the setting before it.
  void fire_at(Time time) noexcept;
  void fire_every(Duration period) noexcept;
  void stop() noexcept;

 private:
  EventLoop& loop_;
  Descriptor timer_;
  EventLoop::Id watch_ = 0;
};

}  // namespace tensorcall::core
