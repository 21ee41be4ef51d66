#include "rpc/scheduler.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <system_error>

#include <tensorcall/error.h>

#include "core/fork.h"

namespace tensorcall::rpc {
namespace {

using namespace std::chrono_literals;

constexpr Duration kTick = 1ms;
// At a tick, a leader that has been away from the poller for this long is replaced.
constexpr Duration kTooLong = 200us;
// Unless tasks share a lock and this many have ended since the last tick. Then it may be away for longer.
constexpr std::uint64_t kBrisk = 8;
constexpr Duration kTooLongIfBrisk = 20ms;
constexpr Duration kThreadIdleLife = 10s;

}  // namespace

struct Worker {
  Scheduler& scheduler;
  // Whether the current task counts towards the cap.
  bool counted = false;
  int wait_depth = 0;
  Scheduler::WaitObserver* observer = nullptr;
  core::Lineage lineage;
};

namespace {

thread_local constinit Worker* current_worker = nullptr;

// A task that forks leaves a copy of its thread in the child, where it works for no scheduler.
Worker* own_worker() noexcept {
  return current_worker != nullptr && !current_worker->lineage.forked() ? current_worker : nullptr;
}

}  // namespace

Scheduler::Waiting::Waiting() noexcept {
  Worker* self = own_worker();
  if (self == nullptr || self->wait_depth++ != 0 || !self->counted) return;
  if (self->observer != nullptr) std::exchange(self->observer, nullptr)->on_wait();
  Scheduler& scheduler = self->scheduler;
  const Lock lock(scheduler.mutex_);
  --scheduler.running_;
  ++scheduler.waiting_;
  if (scheduler.leader_ == self) {
    scheduler.replace_leader(0);
  } else if (!scheduler.tasks_.empty()) {
    scheduler.recruit();
  }
}

// Resuming never waits for the cap: the task may hold something that the running ones need.
Scheduler::Waiting::~Waiting() {
  Worker* self = own_worker();
  if (self == nullptr || --self->wait_depth != 0 || !self->counted) return;
  const Lock lock(self->scheduler.mutex_);
  ++self->scheduler.running_;
  --self->scheduler.waiting_;
}

Scheduler::StillRunning::StillRunning() noexcept {
  if (current_worker != nullptr) ++current_worker->wait_depth;
}

Scheduler::StillRunning::~StillRunning() {
  if (current_worker != nullptr) --current_worker->wait_depth;
}

Scheduler::Unfinished::Unfinished(std::shared_ptr<Scheduler> scheduler) noexcept
    : scheduler_(std::move(scheduler)) {
  const Lock lock(scheduler_->mutex_);
  ++scheduler_->waiting_;
}

Scheduler::Unfinished::~Unfinished() {
  const Lock lock(scheduler_->mutex_);
  --scheduler_->waiting_;
}

Scheduler::Scheduler(std::shared_ptr<Poller> poller, int max_running)
    : poller_(std::move(poller)), max_running_(max_running) {}

void Scheduler::start(core::EventLoop& loop) {
  watchdog_.emplace(loop, [this] { check_leader(); });
  const Lock lock(mutex_);
  recruit();
  if (threads_.empty()) throw Error("cannot start a thread for the agent (see ulimit -u)");
}

void Scheduler::stop() {
  Lock lock(mutex_);
  if (std::exchange(stopping_, true)) return;
  poller_->interrupt();
  recruited_.notify_all();
  // A task may drop the last reference to its own agent. Its thread cannot wait for itself.
  const std::size_t own = owns_current_thread() ? 1 : 0;
  if (own != 0) replace_leader(1);
  thread_exited_.wait(lock, [&] { return threads_.size() == own; });
  stopped_ = true;
  for (std::thread& thread : threads_) thread.detach();
  std::list<std::thread> exited = std::exchange(exited_, {});
  for (Worker self{*this}; !tasks_.empty() && run_one(self, lock);) {
  }
  lock.unlock();
  for (std::thread& thread : exited) thread.join();
  watchdog_.reset();
  poller_->unwatch_all();
}

void Scheduler::post(std::unique_ptr<Task> task) noexcept { enqueue(tasks_, std::move(task)); }
void Scheduler::post_urgent(std::unique_ptr<Task> task) noexcept { enqueue(urgent_, std::move(task)); }

// A busy leader finds the task when it is done, or is replaced by one that does.
void Scheduler::enqueue(TaskQueue& queue, std::unique_ptr<Task> task) noexcept {
  Lock lock(mutex_);
  if (stopped_) {
    lock.unlock();
    return task->run();
  }
  queue.push(std::move(task));
  posted_ += &queue == &tasks_ ? 1 : 0;
  queued_.store(!tasks_.empty(), std::memory_order_relaxed);
  if (stopping_) {
    recruit();
  } else if (!leader_busy_) {
    leader_ != nullptr&& leader_ == current_worker ? poller_->interrupt_self() : poller_->interrupt();
  }
}

std::optional<std::uint64_t> Scheduler::activity_if_idle() {
  const Lock lock(mutex_);
  if (!tasks_.empty() || running_ != 0 || waiting_ != 0) return std::nullopt;
  return posted_;
}

bool Scheduler::owns_current_thread() const noexcept {
  return current_worker != nullptr && &current_worker->scheduler == this;
}

void Scheduler::observe_wait(WaitObserver* observer) noexcept {
  if (current_worker != nullptr) current_worker->observer = observer;
}

void Scheduler::work(std::list<std::thread>::iterator thread) {
  ::pthread_setname_np(::pthread_self(), "tc-worker");
  Worker self{*this};
  current_worker = &self;
  Lock lock(mutex_);
  while (true) {
    if (leader_ == nullptr && !stopping_) {
      lead(self, lock);
    } else if (!run_one(self, lock) && !rest(lock)) {
      break;
    }
  }
  current_worker = nullptr;
  // Each exiting thread joins the one before it, so that at most one is ever left over.
  std::list<std::thread> earlier = std::exchange(exited_, {});
  exited_.splice(exited_.end(), threads_, thread);
  thread_exited_.notify_all();
  lock.unlock();
  for (std::thread& exited : earlier) exited.join();
}

void Scheduler::lead(Worker& self, Lock& lock) {
  leader_ = &self;
  while (leader_ == &self && !stopping_) {
    leader_busy_ = false;
    if (!urgent_.empty() || (!tasks_.empty() && running_ < max_running_)) poller_->interrupt();
    lock.unlock();
    poller_->run();
    lock.lock();
    leader_busy_ = true;
    busy_since_ = poller_->last_time();
    if (!std::exchange(ticking_, true)) watchdog_->fire_every(kTick);
    while (leader_ == &self && run_one(self, lock)) {
    }
  }
  if (leader_ == &self) leader_ = nullptr;
}

bool Scheduler::run_one(Worker& self, Lock& lock) {
  self.counted = urgent_.empty();
  if (self.counted && (tasks_.empty() || (running_ >= max_running_ && !stopping_))) return false;
  std::unique_ptr<Task> task = (self.counted ? tasks_ : urgent_).pop();
  queued_.store(!tasks_.empty(), std::memory_order_relaxed);
  running_ += self.counted ? 1 : 0;
  lock.unlock();
  task->run();
  // The task forked, and this is the child, which has nothing to come back to.
  if (self.lineage.forked()) ::_exit(0);
  task.reset();
  lock.lock();
  running_ -= std::exchange(self.counted, false) ? 1 : 0;
  ++ended_since_tick_;
  return true;
}

// Returns false if the thread should exit.
bool Scheduler::rest(Lock& lock) {
  ++resting_;
  recruited_.wait_for(lock, kThreadIdleLife, [&] { return summoned_ != 0 || stopping_; });
  if (summoned_ != 0) {
    --summoned_;
    return true;
  }
  --resting_;
  return false;
}

void Scheduler::replace_leader(std::size_t helpers) noexcept {
  leader_ = nullptr;
  for (std::size_t i = 0; i <= helpers; ++i) recruit();
}

// If no thread can be had, the next one to finish a task takes the lead, or the next tick tries again.
void Scheduler::recruit() noexcept {
  if (stopped_) return;
  if (resting_ != 0) {
    --resting_;
    ++summoned_;
    return recruited_.notify_one();
  }
  const auto thread = threads_.emplace(threads_.end());
  try {
    *thread = std::thread([self = shared_from_this(), thread] { self->work(thread); });
  } catch (const std::system_error&) {
    threads_.erase(thread);
    short_of_threads_ = true;
  }
}

void Scheduler::check_leader() {
  const Lock lock(mutex_);
  if (stopping_) return;
  if (leader_ == nullptr) {
    if (std::exchange(short_of_threads_, false)) recruit();
    return;
  }
  const Duration away = core::Clock::now() - busy_since_;
  const bool brisk = std::exchange(ended_since_tick_, 0) >= kBrisk && tasks_share_a_lock_;
  if (leader_busy_ && away >= (brisk ? kTooLongIfBrisk : kTooLong)) {
    // What is queued behind a slow task is likely slow too, so the running threads double with each tick.
    const int helpers = std::clamp(max_running_ - running_ - 1, 0, running_);
    replace_leader(std::min(tasks_.size(), static_cast<std::size_t>(helpers)));
  } else if (!leader_busy_ && away >= kTick) {
    ticking_ = false;
    watchdog_->stop();
  }
}

}  // namespace tensorcall::rpc
