// Who polls a link's connection: the leader, a thread that waits for a result, or for a moment nobody.

#include <algorithm>

#include "core/os/interruption.h"
#include "rpc/engine.h"
#include "rpc/link/link.h"

namespace tensorcall::rpc {
namespace {

using namespace std::chrono_literals;

// A peer that takes nothing for this long no longer holds up the thread that is writing to it.
constexpr Duration kStall = 1s;

// Only the holder of the link's lock writes these, so no locked instruction is needed.
void add(std::atomic<int>& hint, int amount) noexcept {
  hint.store(hint.load(std::memory_order_relaxed) + amount, std::memory_order_relaxed);
}

}  // namespace

bool Link::wait(detail::Pending& result, Duration timeout) noexcept {
  locked([&] { begin_wait(); });
  return spin_then_sleep(result, timeout);
}

// A wake-up comes once, and from a thread that may still hold the lock, so only a spinning leader defers.
Duration Link::poll(Cause cause) noexcept {
  if (cause != Cause::watched) {
    mutex_.lock();
  } else if (waiters_.load(std::memory_order_relaxed) != 0 || !mutex_.try_lock()) {
    return Duration::zero();
  }
  Activity activity = Activity::none;
  run_and_unlock([&] {
    if (cause == Cause::descriptor_ready && connection_) (*connection_)->on_ready();
    activity = pump();
  });
  // After a reply it is the caller's turn, and it polls for itself.
  return activity >= Activity::requests ? patience() : Duration::zero();
}

void Link::watch() noexcept {
  locked([&] { add_watcher(); });
}

void Link::unwatch() noexcept {
  locked([&] { --watchers_; });
}

void Link::add_watcher() {
  if (watchers_++ == 0 && connection_) connection_->disarm();
}

void Link::begin_wait() {
  add(waiters_, 1);
  add_watcher();
}

void Link::end_wait() noexcept {
  add(waiters_, -1);
  --watchers_;
}

// In the place of the thread that has just waited, and is likely to be back at once.
void Link::linger(core::Time now) {
  has_waited_ = true;
  if (!streak_.is_long(now) || !backlog_.empty()) return stop_lingering();
  if (lingers_ || !connection_) return;
  if (!expects_reminder_) connection_->remind();
  lingers_ = expects_reminder_ = true;
  add_watcher();
}

bool Link::on_reminder() noexcept {
  if (waiters_.load(std::memory_order_relaxed) != 0 || !mutex_.try_lock()) return true;
  bool again = false;
  run_and_unlock([&] {
    if (!std::exchange(has_waited_, false)) break_streak();
    if (lingers_) pump();
    again = expects_reminder_ = lingers_;
  });
  return again;
}

// Follows `begin_wait`, and ends that wait.
bool Link::spin_then_sleep(detail::Pending& result, Duration timeout) noexcept {
  const core::TraceScope waiting(tracer_, core::Category::wait, {}, peer_rank_);
  core::Time now = core::Clock::now();
  const core::Time deadline = core::after(timeout, now);
  Spinner spinner(now);
  for (core::Time until = now + patience(); !result.ready() && now < std::min(until, deadline);) {
    Activity activity = Activity::none;
    bool ended = false;
    if (mutex_.try_lock()) {
      run_and_unlock([&] {
        int polls = Spinner::polls_per_pause();
        do {
          activity = pump();
        } while (activity == Activity::none && --polls > 0 && !mutex_.wanted() && !result.ready());
        ended = result.ready();
        if (!ended) return;
        end_wait();
        linger(now);
      });
    }
    if (ended) return true;
    now = core::Clock::now();
    if (activity == Activity::bulk) {
      if (core::Interruption::requested()) break;
      until = now + patience();
      spinner.restart(now);
    } else if (!spinner.pause(now)) {
      break;
    }
  }
  locked([&] {
    end_wait();
    if (!result.ready()) break_streak();
  });
  return result.sleep(deadline == core::kNever ? kNoTimeout : deadline - now);
}

void Link::wait_while_writing(detail::Pending& written) noexcept {
  std::uint64_t before = 0;
  std::uint64_t after = 0;
  locked([&] { after = write_steps_; });
  do {
    before = after;
    if (wait(written, kStall)) return;
    locked([&] { after = write_steps_; });
  } while (after != before && !core::Interruption::requested());
}

// Long enough for the peer to wake up and answer, and to copy as much as was last sent to it. Past the cap, a
// wake-up is a small part of the wait.
Duration Link::patience() const noexcept {
  return std::min<Duration>(150us + Duration(last_bytes_sent_.load(std::memory_order_relaxed) / 2), 2ms);
}

}  // namespace tensorcall::rpc
