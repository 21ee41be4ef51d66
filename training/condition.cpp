#include "training/condition.h"

#include <tensorcall/future.h>

namespace tensorcall::training {
namespace {

struct Parking : std::suspend_always {
  void await_suspend(std::coroutine_handle<> coroutine) const noexcept { *place = coroutine; }

  std::coroutine_handle<>* place;
};

Future<void> until_resumed(std::coroutine_handle<>* place) { co_await Parking{{}, place}; }

}  // namespace

bool Condition::wait(std::unique_lock<std::mutex>& lock, Clock::time_point deadline) {
  std::coroutine_handle<> sleeper;
  const Future<void> woken = until_resumed(&sleeper);
  sleepers_.push_back(&sleeper);
  lock.unlock();
  const bool never = deadline == Clock::time_point::max();
  const bool notified = woken.wait(never ? kNoTimeout : deadline - Clock::now());
  const bool in_time = Clock::now() < deadline;
  lock.lock();
  if (std::erase(sleepers_, &sleeper) != 0) sleeper.resume();
  if (!notified && in_time) throw CancelledError("the wait was interrupted");
  return in_time;
}

void Condition::notify_all() {
  for (const std::coroutine_handle<>* sleeper : std::exchange(sleepers_, {})) sleeper->resume();
}

void pause(Duration duration) {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  Condition().wait(lock, deadline_after(duration));
}

}  // namespace tensorcall::training
