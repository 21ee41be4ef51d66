#include "rpc/progress/scheduler.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <exception>

#include <tensorcall/error.h>

#include "core/os/fork.h"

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
// The other threads that must be free before a task may start. The header says why.
constexpr std::size_t kSparesForHandler = 2;
constexpr std::size_t kSparesForContinuation = 1;
// These never exit, so that one handler at a time can run in any shortage.
constexpr std::size_t kFewestThreads = kSparesForHandler + 1;
// For a thread to come free, before requests are refused.
constexpr Duration kPatienceWithoutThreads = 500ms;

}  // namespace

struct Worker {
  Scheduler& scheduler;
  // Whether the current task counts towards the cap.
  bool counted = false;
  int wait_depth = 0;
  // It is within a StillRunning. Under the scheduler's lock.
  bool is_held_up = false;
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
  Worker* self = own_worker();
  if (self == nullptr) return;
  ++self->wait_depth;
  const Lock lock(self->scheduler.mutex_);
  self->is_held_up = true;
  self->scheduler.relieve_leader();
}

Scheduler::StillRunning::~StillRunning() {
  Worker* self = own_worker();
  if (self == nullptr) return;
  --self->wait_depth;
  const Lock lock(self->scheduler.mutex_);
  self->is_held_up = false;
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

Scheduler::Scheduler(std::shared_ptr<Poller> poller, int max_running, std::size_t max_waiting)
    : poller_(std::move(poller)),
      max_running_(max_running),
      max_threads_(max_running + max_waiting + kSparesForHandler) {}

void Scheduler::start(core::EventLoop& loop) {
  watchdog_.emplace(loop, [this] { check_leader(); });
  const Lock lock(mutex_);
  if (!can_spare(kSparesForHandler)) throw Error(core::kOutOfThreads);
  recruit();
}

void Scheduler::stop() {
  Lock lock(mutex_);
  if (std::exchange(stopping_, true)) return;
  poller_->interrupt();
  for (Thread& thread : resting_) thread.summons.notify_one();
  // A task may drop the last reference to its own agent. Its thread cannot wait for itself.
  const std::size_t own = owns_current_thread() ? 1 : 0;
  if (own != 0) replace_leader(1);
  thread_exited_.wait(lock, [&] { return thread_count() == own; });
  stopped_ = true;
  for (Thread& thread : active_) thread.handle.detach();
  Threads exited = std::exchange(exited_, {});
  for (Worker self{*this}; !tasks_.empty() && run_one(self, lock);) {
  }
  lock.unlock();
  for (Thread& thread : exited) thread.handle.join();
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
  } else {
    relieve_leader();
  }
}

void Scheduler::add_to(AgentStats& stats) {
  const Lock lock(mutex_);
  stats.queued_handlers = tasks_.size();
  stats.running_handlers = running_;
  stats.waiting_handlers = waiting_;
}

core::Tracer* Scheduler::tracer_of_this_thread() noexcept {
  const Worker* self = own_worker();
  return self != nullptr ? self->scheduler.tracer_.get() : nullptr;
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

void Scheduler::work(Threads::iterator thread) {
  ::pthread_setname_np(::pthread_self(), "tc-worker");
  Worker self{*this};
  current_worker = &self;
  Lock lock(mutex_);
  while (await_summons(thread, lock)) {
    do {
      if (leader_ == nullptr && !stopping_) lead(self, lock);
    } while ((leader_ == nullptr && !stopping_) || run_one(self, lock));
    thread->is_resting = true;
    resting_.splice(resting_.begin(), active_, thread);
  }
  current_worker = nullptr;
  // Each exiting thread joins the one before it, so that at most one is ever left over.
  Threads earlier = std::exchange(exited_, {});
  exited_.splice(exited_.end(), resting_, thread);
  thread_exited_.notify_all();
  lock.unlock();
  for (Thread& exited : earlier) exited.handle.join();
}

void Scheduler::lead(Worker& self, Lock& lock) {
  leader_ = &self;
  while (leader_ == &self && !stopping_) {
    leader_busy_ = false;
    if (!urgent_.empty() || (!tasks_.empty() && running_ < max_running_ && !short_of_threads_))
      poller_->interrupt();
    lock.unlock();
    poller_->run();
    lock.lock();
    leader_busy_ = true;
    busy_since_ = poller_->last_time();
    keep_ticking();
    while (leader_ == &self && run_one(self, lock)) {
    }
  }
  if (leader_ == &self) leader_ = nullptr;
}

// Returns false if there is nothing that this thread may run.
bool Scheduler::run_one(Worker& self, Lock& lock) {
  if (!urgent_.empty()) {
    run(urgent_.pop(), self, lock);
    return true;
  }
  if (tasks_.empty()) return false;
  if (!stopping_) {
    if (running_ >= max_running_) return false;
    if (!can_spare(kSparesForHandler)) [[unlikely]] {
      return make_do(self, lock);
    }
  }
  starved_since_.reset();
  self.counted = true;
  run(tasks_.pop(), self, lock);
  return true;
}

void Scheduler::run(std::unique_ptr<Task> task, Worker& self, Lock& lock) {
  const int count = self.counted ? 1 : 0;
  queued_.store(!tasks_.empty(), std::memory_order_relaxed);
  running_ += count;
  occupied_ += count;
  lock.unlock();
  task->run();
  // The task forked, and this is the child, which has nothing to come back to.
  if (self.lineage.forked()) ::_exit(0);
  task.reset();
  lock.lock();
  self.counted = false;
  running_ -= count;
  occupied_ -= count;
  ++ended_since_tick_;
}

// `run_one` for when no thread is to be had for a handler. Each tick brings the leader back here.
bool Scheduler::make_do(Worker& self, Lock& lock) {
  const core::Time now = core::Clock::now();
  if (!starved_since_) starved_since_ = now;
  if (now - *starved_since_ < kPatienceWithoutThreads) return false;
  std::unique_ptr<Task> task = tasks_.pop();
  queued_.store(!tasks_.empty(), std::memory_order_relaxed);
  ++waiting_;
  lock.unlock();
  if (task->shed()) task.reset();
  lock.lock();
  --waiting_;
  if (!task) return true;
  if (!stopping_ && !can_spare(kSparesForContinuation)) {
    tasks_.push(std::move(task));
    return false;
  }
  self.counted = true;
  run(std::move(task), self, lock);
  return true;
}

// Returns false if the thread should exit.
bool Scheduler::await_summons(Threads::iterator thread, Lock& lock) {
  const auto is_wanted = [&] { return !thread->is_resting || stopping_; };
  while (!thread->summons.wait_for(lock, kThreadIdleLife, is_wanted) &&
         thread_count() - occupied_ <= kFewestThreads) {
  }
  return !thread->is_resting;
}

// Whether that many threads are free, or can be started, beside the one that is to run a task.
bool Scheduler::can_spare(std::size_t others) noexcept {
  while (thread_count() - occupied_ <= others) {
    if (!start_thread()) return false;
  }
  return true;
}

void Scheduler::replace_leader(std::size_t helpers) noexcept {
  leader_ = nullptr;
  for (std::size_t i = 0; i <= helpers; ++i) recruit();
}

// A small call that comes while the leader writes a large reply should not have to wait for a tick.
void Scheduler::relieve_leader() noexcept {
  if (leader_ != nullptr && leader_->is_held_up && !tasks_.empty() && running_ < max_running_)
    replace_leader(0);
}

// If none can be had, a spare is on its way already, and takes the lead if that is vacant.
void Scheduler::recruit() noexcept {
  if (stopped_ || (resting_.empty() && !start_thread())) return;
  active_.splice(active_.end(), resting_, resting_.begin());
  active_.back().is_resting = false;
  active_.back().summons.notify_one();
}

// It begins by resting.
bool Scheduler::start_thread() noexcept {
  try {
    if (thread_count() < max_threads_) {
      Threads one(1);
      one.front().handle =
          std::thread([self = shared_from_this(), thread = one.begin()] { self->work(thread); });
      resting_.splice(resting_.end(), one);
      return true;
    }
  } catch (const std::exception&) {
    // The system's limit is met like this scheduler's own.
  }
  short_of_threads_ = true;
  if (!stopping_) keep_ticking();
  return false;
}

void Scheduler::keep_ticking() noexcept {
  if (!std::exchange(ticking_, true)) watchdog_->fire_every(kTick);
}

void Scheduler::check_leader() {
  const Lock lock(mutex_);
  if (stopping_) return;
  const bool tries_again = std::exchange(short_of_threads_, false);
  if (leader_ == nullptr) return tries_again ? recruit() : void();
  if (tries_again && !leader_busy_) return poller_->interrupt();
  const Duration away = core::Clock::now() - busy_since_;
  const bool brisk = std::exchange(ended_since_tick_, 0) >= kBrisk && tasks_share_a_lock_;
  if (leader_busy_ && away >= (brisk ? kTooLongIfBrisk : kTooLong)) {
    // What is queued behind a slow task is likely slow too, so the running threads double with each tick.
    // On a busy machine, those that earlier ticks have summoned may not have got a core yet.
    const int coming = static_cast<int>(active_.size()) - static_cast<int>(occupied_);
    const int helpers = std::clamp(max_running_ - running_ - std::max(coming, 0) - 1, 0, running_);
    replace_leader(std::min(tasks_.size(), static_cast<std::size_t>(helpers)));
  } else if (!leader_busy_ && away >= kTick) {
    ticking_ = false;
    watchdog_->stop();
  }
}

}  // namespace tensorcall::rpc
