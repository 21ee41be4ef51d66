#include "rpc/progress/worker.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cassert>

#include "rpc/progress/connection_sleep.h"
#include "rpc/progress/timing.h"

namespace tensorcall::rpc {
namespace {

// After a task that was long in all.
constexpr int kRepliesToTime = 16;
constexpr Duration kSleepOnSource = 10 * kTick;
constexpr Duration kThreadIdleLife = 10 * kStall;

}  // namespace

// `spin` returns without the lock if it has a task, so that none lies between a request and its handler.
[[gnu::hot]] void Worker::work(ThreadPool::Handle thread) {
  ::pthread_setname_np(::pthread_self(), "tc-worker");
  current_worker = this;
  Lock lock(scheduler.mutex_);
  while (true) {
    if (!task && now - last_poll >= kUnattended) poll_between_tasks(lock);
    if (!task) scheduler.take_task(*this, lock);
    if (task) {
      run(lock);
    } else if (scheduler.is_stopping_ || (!spin(lock) && !sleep(lock))) {
      break;
    }
  }
  step_aside(lock);
  sources.forget_candidate();
  current_worker = nullptr;
  lock.lock();
  if (scheduler.is_stopping_) scheduler.poller_->ring();
  scheduler.threads_.exit(thread, lock);
}

// It may be entered without the lock, and returns with it.
[[gnu::hot]] void Worker::run(Lock& lock) {
  while (run_task(lock) && find_task_in_place()) {
  }
  lock.lock();
  give_up_place();
}

[[gnu::hot]] void Worker::give_up_place() noexcept {
  away_since.store(core::kNever, std::memory_order_relaxed);
  has_next_task = false;
  share_own_tasks();
  scheduler.running_ -= std::exchange(is_capped, false) ? 1 : 0;
  scheduler.threads_.vacate();
  attend();
}

// Returns without the lock, and says whether it can keep its place.
[[gnu::hot]] bool Worker::run_task(Lock& lock) {
  bool stays = has_short_task();
  if (!stays || !is_spinner) {
    if (!lock) lock.lock();
    // A lone call is not worth starting the tick for.
    stays = stays && !scheduler.is_stopping_ && (is_spinner || scheduler.has_runnable()) && become_spinner();
    if (!stays) step_aside(lock);
  }
  if (lock) lock.unlock();
  has_stepped_aside = !stays;
  has_next_task = stays && !own.empty();
  if (stays) {
    if (sources.has_candidate()) sources.acquire_candidate();
    go_away(now);
  } else {
    now = core::Clock::now();
  }
  run_and_time_task();
  return stays && is_capped && come_back();
}

[[gnu::hot]] void Worker::run_and_time_task() {
  task->run();
  // The task forked, and this is the child, which has nothing to come back to.
  if (lineage.forked()) ::_exit(0);
  const core::Time end = core::Clock::now();
  const Duration time = end - std::exchange(now, end);
  run_time->record(time - std::exchange(replying, {}) < scheduler.short_run_);
  replies_to_time = time >= scheduler.short_run_ ? kRepliesToTime : std::max(replies_to_time - 1, 0);
  has_stepped_aside = false;
  task.reset();
}

// It takes no lock. Its own tasks keep it from its sources for no longer than the scheduler's would.
[[gnu::hot]] bool Worker::find_task_in_place() {
  const auto must_yield = [&] {
    return scheduler.is_place_wanted() || has_handed.load(std::memory_order_relaxed);
  };
  if (must_yield()) return false;
  if (own.empty()) {
    has_next_task = false;
    is_keeping_place.store(is_polling = true, std::memory_order_relaxed);
    sources.spin(now, [&] { return !own.empty() || must_yield(); });
    is_keeping_place.store(is_polling = false, std::memory_order_relaxed);
    last_poll = now;
    if (sources.empty()) sources.forget_candidate();
  }
  if (own.empty() || now - last_poll >= kUnattended) return false;
  begin_in_place(own.pop());
  return true;
}

void Worker::begin_in_place(std::unique_ptr<Task> next) noexcept {
  task = std::move(next);
  run_time = task->run_time;
  ++own_begun;
}

// Returns false if there was nothing to spin on.
[[gnu::hot]] bool Worker::spin(Lock& lock) {
  if (!handed.empty()) take_handed();
  if (sources.empty() && !sources.has_candidate()) return false;
  if (!sources.is_moving_bulk() && !become_spinner()) {
    const bool may_reside = scheduler.running_ + 1 < scheduler.max_running_;
    if (has_short_task() && (has_read_several || !may_reside || suits_lone_spinner())) {
      hand_over(lock);
    } else if (may_reside && scheduler.can_spare(ThreadPool::kSparesForHandler + 1)) {
      reside(lock);
    } else {
      leave_sources(lock);
    }
    return true;
  }
  if (!scheduler.can_spare(ThreadPool::kSparesForOthers)) {
    leave_sources(lock);
    return true;
  }
  count_as_poller(true);
  lock.unlock();
  if (sources.has_candidate()) sources.acquire_candidate();
  is_polling = true;
  // What is queued now has been left to the spinners, so any other worker polls for a round first.
  const core::Time start = now;
  sources.spin(now, [&] {
    return task || (scheduler.has_runnable() && (is_spinner || now != start)) ||
           has_handed.load(std::memory_order_relaxed);
  });
  is_polling = false;
  last_poll = now;
  if (sources.empty()) sources.forget_candidate();
  if (task) return true;
  lock.lock();
  count_as_poller(false);
  return true;
}

// A queue that never runs dry must not keep a worker from its sources.
void Worker::poll_between_tasks(Lock& lock) {
  last_poll = now;
  if (!handed.empty()) take_handed();
  if (sources.empty()) return;
  lock.unlock();
  is_polling = true;
  sources.poll_once();
  is_polling = false;
  lock.lock();
}

// Returns false if the thread should exit.
[[gnu::hot]] bool Worker::sleep(Lock& lock) {
  using Kind = Poller::Event::Kind;
  assert(sources.empty() && handed.empty());
  stop_attending();
  lock.unlock();
  Poller::Event event = scheduler.poller_->wait(kThreadIdleLife);
  if (event.kind == Kind::tick) scheduler.on_tick(core::Clock::now(), Scheduler::Tick::of_timer);
  // A connection's first task makes it attentive, which spares a turn at the lock.
  if (event.kind != Kind::descriptor) {
    lock.lock();
    attend();
    if (event.kind == Kind::bell) scheduler.has_rung_ = false;
    if (event.kind == Kind::timeout) return !scheduler.threads_.has_surplus();
    lock.unlock();
  }
  is_polling = true;
  if (event.source) sources.poll_woken(std::move(event.source), event.cause);
  is_polling = false;
  now = core::Clock::now();
  lock.lock();
  attend();
  return true;
}

// One thread runs such short tasks faster than a resident for each connection would.
bool Worker::suits_lone_spinner() const noexcept {
  return scheduler.max_spinners_ == 1 && (scheduler.shares_lock_ || sources.is_in_memory());
}

// A worker that spins takes its sources.
void Worker::hand_over(Lock& lock) {
  lock.unlock();
  sources.acquire_candidate(true);
  sources.forget_candidate();
  lock.lock();
  // If the spinners have gone meanwhile, this worker becomes one.
  if (sources.empty() || scheduler.spinners_.empty()) return;
  std::rotate(scheduler.spinners_.begin(), scheduler.spinners_.begin() + 1, scheduler.spinners_.end());
  Worker& spinner = *scheduler.spinners_.back();
  std::ranges::move(sources.take_all(), std::back_inserter(spinner.handed));
  spinner.has_handed.store(true, std::memory_order_relaxed);
}

// A caller and the worker that serves it stay together on a core, where the poller would wake whichever
// worker slept last. It takes no lock between two tasks.
[[gnu::hot]] void Worker::reside(Lock& lock) {
  scheduler.begin_place(*this);
  scheduler.residents_.push_back(this);
  is_resident = true;
  step_aside(lock);
  for (ConnectionSleep sleep; sleep_as_resident(sleep) && run_as_resident();) scheduler.tick_early(now);
  lock.lock();
  std::erase(scheduler.residents_, this);
  scheduler.running_ += std::exchange(has_lost_place, false) ? 1 : 0;
  task ? attend() : give_up_place();
}

// Returns whether it has a task, and is to run that as a resident.
[[gnu::hot]] bool Worker::sleep_as_resident(ConnectionSleep& sleep) {
  is_keeping_place.exchange(is_polling = true);
  if (is_resident && scheduler.has_free_place_.load(std::memory_order_relaxed))
    sources.sleep_on_one(sleep, now + kSleepOnSource);
  is_keeping_place.store(is_polling = false, std::memory_order_relaxed);
  const core::Time before = std::exchange(now, core::Clock::now());
  has_busy_caller = now - before < kTick;
  if (!task || !is_resident || (has_short_task() && suits_lone_spinner())) return false;
  return !(has_short_task() ? scheduler.lacks_spinners_ : scheduler.has_idle_cores_)
              .load(std::memory_order_relaxed);
}

// Returns false if the tick has stepped in, or the task has waited in the library.
[[gnu::hot]] bool Worker::run_as_resident() {
  has_stepped_aside = !has_short_task() || !has_busy_caller;
  is_away_as_resident = !has_stepped_aside;
  has_stepped_aside ? sources.release_all() : go_away(now);
  run_and_time_task();
  return is_resident && (!is_away_as_resident || come_back());
}

// The caller may get this core and send its next request at once, which must not wake another worker.
[[gnu::hot]] void Worker::take_source_back() {
  if (!has_busy_caller) return;
  sources.acquire_candidate(true);
  is_away_as_resident = true;
  go_away(core::Clock::now());
}

void Worker::leave_sources(Lock& lock) {
  step_aside(lock);
  sources.forget_candidate();
  lock.lock();
  attend();
}

void Worker::attend() noexcept {
  scheduler.attentive_ += std::exchange(is_attentive, true) ? 0 : 1;
  is_resident = false;
}

[[gnu::hot]] bool Worker::become_spinner() {
  if (is_spinner || scheduler.spinners_.size() == scheduler.max_spinners_) return is_spinner;
  // Beside other long tasks, a wake-up costs less than the core does.
  if (!has_short_task() &&
      scheduler.spinners_.size() + scheduler.running_ - (is_capped ? 1 : 0) >= scheduler.max_spinners_)
    return false;
  attend();
  scheduler.spinners_.push_back(this);
  scheduler.update_hints();
  return is_spinner = true;
}

void Worker::go_away(core::Time time) noexcept {
  away_since = time;
  if (!scheduler.is_guarding_) scheduler.start_guarding();
}

void Worker::count_as_poller(bool does) noexcept {
  if (std::exchange(counts_as_poller, does) != does) scheduler.threads_.add_pollers(does ? 1 : -1);
}

[[gnu::hot]] void Worker::stop_attending() noexcept {
  scheduler.attentive_ -= std::exchange(is_attentive, false) ? 1 : 0;
  if (std::exchange(is_spinner, false)) std::erase(scheduler.spinners_, this);
  away_since.store(core::kNever, std::memory_order_relaxed);
  share_own_tasks();
  scheduler.update_hints();
}

// They were read while the scheduler's queue was empty, so they come before all that is there.
void Worker::share_own_tasks() noexcept {
  scheduler.posted_ += std::exchange(own_begun, 0) + own.size();
  scheduler.tasks_.prepend(own);
}

// Lets go of the lock.
[[gnu::hot]] void Worker::step_aside(Lock& lock) noexcept {
  if (!handed.empty()) take_handed();
  stop_attending();
  scheduler.announce_work();
  lock.unlock();
  sources.release_all();
}

void Worker::take_handed() {
  sources.add(std::exchange(handed, {}));
  has_handed.store(false, std::memory_order_relaxed);
}

}  // namespace tensorcall::rpc
