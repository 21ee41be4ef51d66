#include "rpc/progress/scheduler.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cassert>

#include <tensorcall/error.h>

#include "core/os/fork.h"
#include "rpc/progress/poll_set.h"
#include "rpc/progress/timing.h"

namespace tensorcall::rpc {
namespace {

using namespace std::chrono_literals;

// About what it takes to wake another thread.
constexpr Duration kShortRun = 20us;
// Passing a shared lock from thread to thread takes several wake-ups.
constexpr int kWakeUpsPerSharedLock = 5;
// After a task that was long in all.
constexpr int kRepliesToTime = 16;
constexpr Duration kSleepOnSource = 10 * kTick;
constexpr Duration kWary = 4 * kTick;
constexpr Duration kThreadIdleLife = 10s;

// Each spinning worker has a caller that needs a core too.
std::size_t half_of_the_cores() noexcept {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::max(CPU_COUNT(&cores) / 2, 1) : 1;
}

}  // namespace

struct Worker {
  Scheduler& scheduler;
  core::Lineage lineage;
  // Its last reading of the clock.
  core::Time now;
  // While it is away, the scheduler's lock guards this.
  PollSet sources;
  bool is_polling = false;
  core::Time last_poll;

  // The task that it is about to run, and the state of the one that it is running.
  std::unique_ptr<Task> task;
  RunTime* run_time = nullptr;
  bool is_capped = false;
  // It did so before the task began.
  bool has_stepped_aside = false;
  // For how many more tasks it times their replies, and what that of this one has taken.
  int replies_to_time = 1;
  Duration replying{};
  int wait_depth = 0;
  Scheduler::WaitObserver* observer = nullptr;

  // These are written under the scheduler's lock, and by another thread only while this one is away.
  bool is_attentive = true;
  bool is_spinner = false;
  bool counts_as_poller = false;
  // The tick is on for its sake.
  bool is_guarded = false;

  // When it left its sources for a short task. Release and acquire: that passes `sources` on to the tick.
  std::atomic<core::Time> away_since{core::kNever};
  // It will be back as soon as it has a core. A hint.
  std::atomic<bool> is_replying{false};
  // Sources that other workers have passed on. Under the lock, and the flag is a hint.
  PollSet::Sources handed;
  std::atomic<bool> has_handed{false};
};

namespace {

thread_local constinit Worker* current_worker = nullptr;

// A task that forks leaves a copy of its thread in the child, where it works for no scheduler.
Worker* own_worker() noexcept {
  return current_worker != nullptr && !current_worker->lineage.forked() ? current_worker : nullptr;
}

void take_handed(Worker& worker) {
  if (worker.handed.empty()) return;
  worker.sources.add(std::exchange(worker.handed, {}));
  worker.has_handed.store(false, std::memory_order_relaxed);
}

}  // namespace

Scheduler::Waiting::Waiting(Place place) noexcept : self_(own_worker()) {
  if (self_ == nullptr || self_->wait_depth++ != 0) return;
  assert(!self_->is_polling);
  gives_up_place_ = place == Place::given_up && self_->is_capped;
  if (gives_up_place_ && self_->observer != nullptr) std::exchange(self_->observer, nullptr)->on_wait();
  Scheduler& scheduler = self_->scheduler;
  Lock lock(scheduler.mutex_);
  scheduler.running_ -= gives_up_place_ ? 1 : 0;
  scheduler.waiting_ += gives_up_place_ ? 1 : 0;
  scheduler.step_aside(*self_, lock);
}

// Resuming never waits for the cap: the task may hold something that the running ones need.
Scheduler::Waiting::~Waiting() {
  if (self_ == nullptr || self_->lineage.forked() || --self_->wait_depth != 0 || !gives_up_place_) return;
  Scheduler& scheduler = self_->scheduler;
  const Lock lock(scheduler.mutex_);
  ++scheduler.running_;
  --scheduler.waiting_;
  scheduler.announce_work();
}

// Reading the clock is worth it only once a task has been long.
Scheduler::Replying::Replying() noexcept : self_(current_worker) {
  if (self_ == nullptr) return;
  self_->is_replying.store(true, std::memory_order_relaxed);
  if (self_->replies_to_time != 0) start_ = core::Clock::now();
}

Scheduler::Replying::~Replying() {
  if (self_ != nullptr) self_->is_replying.store(false, std::memory_order_relaxed);
  if (start_ != core::Time()) self_->replying += core::Clock::now() - start_;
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
      short_run_(kShortRun),
      max_spinners_(half_of_the_cores()),
      threads_(max_running + max_waiting + ThreadPool::kSparesForHandler, [this](ThreadPool::Handle thread) {
        return [self = shared_from_this(), thread] { self->work(thread); };
      }) {}

void Scheduler::expect_shared_lock() noexcept {
  short_run_ = kWakeUpsPerSharedLock * kShortRun;
  max_spinners_ = 1;
}

void Scheduler::start() {
  const Lock lock(mutex_);
  if (!can_spare(ThreadPool::kSparesForHandler)) throw Error(core::kOutOfThreads);
}

void Scheduler::stop() {
  // A task may drop the last reference to its own agent.
  const Waiting waiting(Waiting::Place::kept);
  Lock lock(mutex_);
  if (std::exchange(is_stopping_, true)) return;
  poller_->ring();
  announce_work();
  threads_.await_exits(owns_current_thread(), lock);
  has_stopped_ = true;
  while (!urgent_.empty() || !tasks_.empty()) {
    std::unique_ptr<Task> task = (urgent_.empty() ? tasks_ : urgent_).pop();
    lock.unlock();
    std::exchange(task, nullptr)->run();
    lock.lock();
  }
}

void Scheduler::post(std::unique_ptr<Task> task) noexcept {
  if (task->run_time == nullptr) task->run_time = &of_continuations_;
  enqueue(tasks_, std::move(task));
}

void Scheduler::post_urgent(std::unique_ptr<Task> task) noexcept {
  if (task->run_time == nullptr) task->run_time = &of_urgent_tasks_;
  enqueue(urgent_, std::move(task));
}

void Scheduler::enqueue(TaskQueue& queue, std::unique_ptr<Task> task) noexcept {
  Worker* self = current_worker;
  const bool is_capped = &queue == &tasks_;
  Lock lock(mutex_);
  if (has_stopped_) {
    lock.unlock();
    return task->run();
  }
  posted_ += is_capped ? 1 : 0;
  // The first task that a worker reads is its own, and never sees the queue.
  if (is_capped && self != nullptr && &self->scheduler == this && self->is_polling && !self->task) {
    count_as_poller(*self, false);
    if (tasks_.empty() && running_ < max_running_ && threads_.has_spares(ThreadPool::kSparesForHandler))
      return begin(std::move(task), true, *self);
  }
  queue.push(std::move(task));
  announce_work();
}

// Follows any change to the queues, to the count of running tasks, or to who is attentive. A worker that is
// woken comes here again before it steps aside, and so wakes the next.
void Scheduler::announce_work() noexcept {
  assert(mutex_.is_held() && running_ >= 0 && waiting_ >= 0);
  assert(spinners_.size() <= max_spinners_ && std::cmp_less_equal(spinners_.size(), attentive_));
  const bool is_runnable =
      !urgent_.empty() ||
      (!tasks_.empty() && (is_stopping_ || (running_ < max_running_ && !is_short_of_threads_)));
  has_runnable_.store(is_runnable, std::memory_order_relaxed);
  if (!is_runnable || attentive_ != 0 || has_stopped_) return;
  if (threads_.free() == 0) start_thread();
  if (!std::exchange(has_rung_, true)) poller_->ring();
}

void Scheduler::add_to(AgentStats& stats) {
  const Lock lock(mutex_);
  stats.queued_handlers = tasks_.size();
  stats.running_handlers = running_;
  stats.waiting_handlers = waiting_;
}

std::optional<std::uint64_t> Scheduler::activity_if_idle() {
  const Lock lock(mutex_);
  if (!tasks_.empty() || running_ != 0 || waiting_ != 0) return std::nullopt;
  return posted_;
}

bool Scheduler::owns_current_thread() const noexcept {
  return current_worker != nullptr && &current_worker->scheduler == this;
}

core::Tracer* Scheduler::tracer_of_this_thread() noexcept {
  const Worker* self = own_worker();
  return self != nullptr ? self->scheduler.tracer_.get() : nullptr;
}

bool Scheduler::is_polling() noexcept { return current_worker != nullptr && current_worker->is_polling; }

void Scheduler::observe_wait(WaitObserver* observer) noexcept {
  if (current_worker != nullptr) current_worker->observer = observer;
}

void Scheduler::end_soon(Next next) noexcept {
  Worker* self = own_worker();
  if (self == nullptr || self->wait_depth != 0 || !std::exchange(self->has_stepped_aside, false)) return;
  Scheduler& scheduler = self->scheduler;
  Lock lock(scheduler.mutex_);
  if ((!self->sources.has_candidate() && next == Next::request) || !scheduler.become_spinner(*self)) return;
  lock.unlock();
  self->sources.acquire_candidate();
  lock.lock();
  if (self->sources.empty() && next == Next::request) return scheduler.step_aside(*self, lock);
  scheduler.guard(*self);
  self->away_since.store(core::Clock::now(), std::memory_order_release);
}

void Scheduler::restart_timing() noexcept {
  if (current_worker != nullptr && current_worker->has_stepped_aside)
    current_worker->now = core::Clock::now();
}

// `spin` returns without the lock if it has a task, so that none lies between a request and its handler.
void Scheduler::work(ThreadPool::Handle thread) {
  ::pthread_setname_np(::pthread_self(), "tc-worker");
  Worker self{.scheduler = *this, .now = core::Clock::now()};
  current_worker = &self;
  Lock lock(mutex_);
  while (true) {
    if (!self.task && self.now - self.last_poll >= kUnattended) poll_between_tasks(self, lock);
    if (!self.task) take_task(self, lock);
    if (self.task) {
      run(self, lock);
    } else if (is_stopping_ || (!spin(self, lock) && !sleep(self, lock))) {
      break;
    }
  }
  step_aside(self, lock);
  self.sources.forget_candidate();
  current_worker = nullptr;
  lock.lock();
  if (is_stopping_) poller_->ring();
  threads_.exit(thread, lock);
}

void Scheduler::take_task(Worker& self, Lock& lock) {
  while (!self.task && !(urgent_.empty() && tasks_.empty())) {
    const bool is_urgent = !urgent_.empty();
    TaskQueue& queue = is_urgent ? urgent_ : tasks_;
    if (!is_stopping_) {
      // A second thread would only slow the spinners down.
      if (is_short(queue.front().run_time, self) && !self.is_spinner && spinners_.size() == max_spinners_)
        break;
      if (!is_urgent && running_ >= max_running_) break;
      if (!can_spare(is_urgent ? ThreadPool::kSparesForOthers : ThreadPool::kSparesForHandler) &&
          !is_urgent) {
        if (shed_or_begin(self, lock)) continue;
        break;
      }
    }
    if (!is_urgent) starved_since_.reset();
    begin(queue.pop(), !is_urgent, self);
  }
  announce_work();
}

void Scheduler::begin(std::unique_ptr<Task> task, bool is_capped, Worker& self) noexcept {
  assert(self.is_attentive && !self.task);
  self.run_time = task->run_time;
  self.task = std::move(task);
  self.is_capped = is_capped;
  running_ += is_capped ? 1 : 0;
  threads_.occupy();
}

// For when no thread is to be had for a handler. Each tick brings a worker back here. Returns whether
// the queue has moved.
bool Scheduler::shed_or_begin(Worker& self, Lock& lock) {
  const core::Time now = core::Clock::now();
  if (!starved_since_) starved_since_ = now;
  if (now - *starved_since_ < kStall / 2) return false;
  std::unique_ptr<Task> task = tasks_.pop();
  ++waiting_;
  lock.unlock();
  if (task->shed()) task.reset();
  lock.lock();
  attend(self);
  --waiting_;
  if (task && !is_stopping_ && !can_spare(ThreadPool::kSparesForOthers)) {
    tasks_.push(std::move(task));
    return false;
  }
  if (task) begin(std::move(task), true, self);
  return true;
}

// It may be entered without the lock, and returns with it.
void Scheduler::run(Worker& self, Lock& lock) {
  bool stays = is_short(self.run_time, self);
  if (!stays || !self.is_guarded) {
    if (!lock) lock.lock();
    // A lone call is not worth starting the tick for.
    stays = stays && !is_stopping_ && (self.is_spinner || has_runnable()) && become_spinner(self);
    stays ? guard(self) : step_aside(self, lock);
  }
  if (lock) lock.unlock();
  self.has_stepped_aside = !stays;
  if (stays) {
    if (self.sources.has_candidate()) self.sources.acquire_candidate();
    self.away_since.store(self.now, std::memory_order_release);
  } else {
    self.now = core::Clock::now();
  }

  self.task->run();
  // The task forked, and this is the child, which has nothing to come back to.
  if (self.lineage.forked()) ::_exit(0);
  const core::Time end = core::Clock::now();
  const Duration time = end - std::exchange(self.now, end);
  self.run_time->record(time - std::exchange(self.replying, {}) < short_run_);
  self.replies_to_time = time >= short_run_ ? kRepliesToTime : std::max(self.replies_to_time - 1, 0);
  self.has_stepped_aside = false;
  self.task.reset();

  lock.lock();
  self.away_since.store(core::kNever, std::memory_order_relaxed);
  running_ -= std::exchange(self.is_capped, false) ? 1 : 0;
  threads_.vacate();
  attend(self);
}

// Returns false if there was nothing to spin on.
bool Scheduler::spin(Worker& self, Lock& lock) {
  take_handed(self);
  if (self.sources.empty() && !self.sources.has_candidate()) return false;
  if (!self.sources.is_moving_bulk() && !become_spinner(self)) {
    is_short(self.run_time, self) ? hand_over(self, lock) : sleep_on_source(self, lock);
    return true;
  }
  if (!can_spare(ThreadPool::kSparesForOthers)) {
    step_aside(self, lock);
    self.sources.forget_candidate();
    lock.lock();
    attend(self);
    return true;
  }
  count_as_poller(self, true);
  lock.unlock();
  if (self.sources.has_candidate()) self.sources.acquire_candidate();
  self.is_polling = true;
  // What is queued now has been left to the spinners, so any other worker polls for a round first.
  const core::Time start = self.now;
  self.sources.spin(self.now, [&] {
    return self.task || (has_runnable() && (self.is_spinner || self.now != start)) ||
           self.has_handed.load(std::memory_order_relaxed);
  });
  self.is_polling = false;
  self.last_poll = self.now;
  if (self.sources.empty()) self.sources.forget_candidate();
  if (self.task) return true;
  lock.lock();
  count_as_poller(self, false);
  return true;
}

// A queue that never runs dry must not keep a worker from its sources.
void Scheduler::poll_between_tasks(Worker& self, Lock& lock) {
  self.last_poll = self.now;
  take_handed(self);
  if (self.sources.empty()) return;
  lock.unlock();
  self.is_polling = true;
  self.sources.poll_once();
  self.is_polling = false;
  lock.lock();
}

void Scheduler::count_as_poller(Worker& self, bool does) noexcept {
  if (std::exchange(self.counts_as_poller, does) != does) threads_.add_pollers(does ? 1 : -1);
}

// What has blocked one short task, such as a lock, may well block those of other kinds.
bool Scheduler::is_short(const RunTime* kind, const Worker& self) const noexcept {
  return kind != nullptr && kind->is_short() && self.now >= wary_until_.load(std::memory_order_relaxed);
}

// Returns false if the thread should exit.
bool Scheduler::sleep(Worker& self, Lock& lock) {
  using Kind = Poller::Event::Kind;
  assert(self.sources.empty() && self.handed.empty());
  stop_attending(self);
  lock.unlock();
  Poller::Event event = poller_->wait(kThreadIdleLife);
  if (event.kind == Kind::tick) on_tick();
  lock.lock();
  attend(self);
  if (event.kind == Kind::bell) has_rung_ = false;
  if (event.kind == Kind::timeout) return !threads_.has_surplus();
  lock.unlock();
  self.is_polling = true;
  if (event.source) self.sources.poll_woken(std::move(event.source), event.cause);
  self.is_polling = false;
  self.now = core::Clock::now();
  lock.lock();
  return true;
}

void Scheduler::on_tick() {
  const core::Time now = core::Clock::now();
  poller_->tick_sources(now);
  PollSet unattended;
  Lock lock(mutex_);
  for (Worker* worker : std::vector(spinners_)) {
    if (worker->away_since.load(std::memory_order_acquire) > now - kUnattended ||
        worker->is_replying.load(std::memory_order_relaxed))
      continue;
    // Further tasks of this kind then need not wait for a tick each.
    worker->run_time->forget();
    wary_until_.store(now + kWary, std::memory_order_relaxed);
    take_handed(*worker);
    unattended.add(worker->sources.take_all());
    stop_attending(*worker);
  }
  const bool tries_again = std::exchange(is_short_of_threads_, false);
  if (!tries_again && std::ranges::none_of(spinners_, &Worker::is_guarded))
    poller_->stop_ticking_unless_wanted();
  lock.unlock();
  unattended.release_all();
}

void Scheduler::attend(Worker& self) noexcept {
  attentive_ += std::exchange(self.is_attentive, true) ? 0 : 1;
}

bool Scheduler::become_spinner(Worker& self) {
  if (self.is_spinner || spinners_.size() == max_spinners_) return self.is_spinner;
  // Beside other long tasks, a wake-up costs less than the core does.
  if (!is_short(self.run_time, self) &&
      spinners_.size() + running_ - (self.is_capped ? 1 : 0) >= max_spinners_)
    return false;
  attend(self);
  spinners_.push_back(&self);
  return self.is_spinner = true;
}

void Scheduler::guard(Worker& self) noexcept {
  if (!std::exchange(self.is_guarded, true)) poller_->start_ticking();
}

// For a worker with short tasks that may not spin. One that does so takes its sources.
void Scheduler::hand_over(Worker& self, Lock& lock) {
  lock.unlock();
  self.sources.acquire_candidate(true);
  self.sources.forget_candidate();
  lock.lock();
  // If the spinners have gone meanwhile, this worker becomes one.
  if (self.sources.empty() || spinners_.empty()) return;
  std::rotate(spinners_.begin(), spinners_.begin() + 1, spinners_.end());
  Worker& spinner = *spinners_.back();
  std::ranges::move(self.sources.take_all(), std::back_inserter(spinner.handed));
  spinner.has_handed.store(true, std::memory_order_relaxed);
}

// For one with long tasks. A caller and the worker that serves it then stay together on a core, where the
// poller would wake whichever worker slept last.
void Scheduler::sleep_on_source(Worker& self, Lock& lock) {
  const bool may_sleep = can_spare(ThreadPool::kSparesForHandler + 1);
  threads_.occupy();
  step_aside(self, lock);
  if (!may_sleep) self.sources.forget_candidate();
  const auto on_waking = [&] {
    const Lock held(mutex_);
    threads_.vacate();
    attend(self);
    self.is_polling = true;
  };
  self.sources.sleep_on_candidate(self.now + kSleepOnSource, on_waking);
  self.is_polling = false;
  self.now = core::Clock::now();
  lock.lock();
}

void Scheduler::stop_attending(Worker& worker) noexcept {
  attentive_ -= std::exchange(worker.is_attentive, false) ? 1 : 0;
  if (std::exchange(worker.is_spinner, false)) std::erase(spinners_, &worker);
  worker.is_guarded = false;
  worker.away_since.store(core::kNever, std::memory_order_relaxed);
}

// Lets go of the lock.
void Scheduler::step_aside(Worker& self, Lock& lock) noexcept {
  take_handed(self);
  stop_attending(self);
  announce_work();
  lock.unlock();
  self.sources.release_all();
}

// Whether that many threads are free, or can be started, beside the one that is to run a task.
bool Scheduler::can_spare(std::size_t others) noexcept {
  while (!threads_.has_spares(others)) {
    if (!start_thread()) return false;
  }
  return true;
}

// A new thread is attentive.
bool Scheduler::start_thread() noexcept {
  if (threads_.start_thread()) {
    ++attentive_;
    return true;
  }
  is_short_of_threads_ = true;
  poller_->start_ticking();
  return false;
}

}  // namespace tensorcall::rpc
