#include "rpc/progress/scheduler.h"

#include <sched.h>

#include <algorithm>
#include <cassert>

#include <tensorcall/error.h>

#include "rpc/progress/timing.h"
#include "rpc/progress/worker.h"

namespace tensorcall::rpc {
namespace {

// Passing a shared lock from thread to thread takes several wake-ups.
constexpr int kWakeUpsPerSharedLock = 5;
constexpr Duration kWary = 4 * kTick;

// Each spinning worker has a caller that needs a core too.
std::size_t half_of_the_cores() noexcept {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? std::max(CPU_COUNT(&cores) / 2, 1) : 1;
}

void set_if_changed(std::atomic<bool>& hint, bool value) noexcept {
  if (hint.load(std::memory_order_relaxed) != value) hint.store(value, std::memory_order_relaxed);
}

}  // namespace

Scheduler::Waiting::Waiting(Place place) noexcept : self_(Worker::of_this_thread()) {
  if (self_ == nullptr || self_->wait_depth++ != 0) return;
  assert(!self_->is_polling);
  gives_up_place_ = place == Place::given_up && self_->is_capped;
  if (gives_up_place_ && self_->observer != nullptr) std::exchange(self_->observer, nullptr)->on_wait();
  Scheduler& scheduler = self_->scheduler;
  Lock lock(scheduler.mutex_);
  scheduler.running_ -= gives_up_place_ ? 1 : 0;
  scheduler.waiting_ += gives_up_place_ ? 1 : 0;
  self_->step_aside(lock);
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
Scheduler::Replying::Replying(bool ends_task, bool is_small) noexcept {
  Worker* const self = current_worker;
  if (self == nullptr) return;
  if (ends_task && self->has_stepped_aside) end_soon(Next::request);
  if (!is_small) return;
  self_ = self;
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

// The tasks behind it in its worker's own queue must keep the agent from looking idle.
Scheduler::Ignored::Ignored(Scheduler& scheduler) noexcept : count_(scheduler.ignored_) {
  if (scheduler.owns_current_thread() && current_worker->has_next_task) {
    const Lock lock(scheduler.mutex_);
    current_worker->share_own_tasks();
    scheduler.announce_work();
  }
  ++count_;
}

Scheduler::Scheduler(std::shared_ptr<Poller> poller, int max_running, std::size_t max_waiting)
    : poller_(std::move(poller)),
      max_running_(max_running),
      short_run_(kWakeUp),
      max_spinners_(half_of_the_cores()),
      threads_(max_running + max_waiting + ThreadPool::kSparesForHandler, [this](ThreadPool::Handle thread) {
        return [self = shared_from_this(), thread] { Worker{.scheduler = *self}.work(thread); };
      }) {}

void Scheduler::expect_shared_lock() noexcept {
  short_run_ = kWakeUpsPerSharedLock * kWakeUp;
  max_spinners_ = 1;
  shares_lock_ = true;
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
  Worker* const self = current_worker;
  if (self != nullptr && &self->scheduler == this && self->is_polling) {
    if (self->is_capped && self->is_spinner && !is_place_wanted() && is_short(task->run_time, *self))
      return self->own.push(std::move(task));
    if (self->is_resident && self->is_keeping_place.exchange(false))
      return self->begin_in_place(std::move(task));
  }
  enqueue(tasks_, std::move(task), self);
}

void Scheduler::post_urgent(std::unique_ptr<Task> task) noexcept {
  if (task->run_time == nullptr) task->run_time = &of_urgent_tasks_;
  enqueue(urgent_, std::move(task), current_worker);
}

[[gnu::hot]] void Scheduler::enqueue(TaskQueue& queue, std::unique_ptr<Task> task, Worker* self) noexcept {
  const bool is_capped = &queue == &tasks_;
  const bool is_polling_here = self != nullptr && &self->scheduler == this && self->is_polling;
  const bool is_read_here = is_capped && is_polling_here;
  Lock lock(mutex_);
  if (has_stopped_) {
    lock.unlock();
    return task->run();
  }
  posted_ += is_capped ? 1 : 0;
  if (is_polling_here) self->attend();
  if (is_read_here) self->has_read_several = self->task != nullptr;
  // The first task that a worker reads is its own, and never sees the queue.
  if (is_read_here && !self->is_capped && !self->task) {
    self->count_as_poller(false);
    if (tasks_.empty() && running_ < max_running_ && threads_.has_spares(ThreadPool::kSparesForHandler))
      return begin(std::move(task), true, *self);
  }
  queue.push(std::move(task));
  announce_work();
}

// Follows any change to the queues, to the count of running tasks, or to who is attentive. A worker that is
// woken comes here again before it steps aside, and so wakes the next.
[[gnu::hot]] void Scheduler::announce_work() noexcept {
  assert(mutex_.is_held() && running_ >= 0 && waiting_ >= 0);
  assert(spinners_.size() <= max_spinners_ && std::cmp_less_equal(spinners_.size(), attentive_));
  update_hints();
  if (lacks_places()) take_back_places();
  const bool is_runnable =
      !urgent_.empty() ||
      (!tasks_.empty() && (is_stopping_ || (running_ < max_running_ && !is_short_of_threads_)));
  set_if_changed(has_runnable_, is_runnable);
  set_if_changed(is_place_wanted_, is_runnable || !tasks_.empty() || running_ > max_running_ || is_stopping_);
  if (!is_runnable || attentive_ != 0 || has_stopped_) return;
  if (threads_.free() == 0) start_thread();
  if (!std::exchange(has_rung_, true)) poller_->ring();
}

// A sleeping resident would not notice that its place is wanted. One that goes to sleep after this has looked
// at it sees the hint, since both exchange the same word.
void Scheduler::take_back_places() noexcept {
  for (Worker* resident : residents_) {
    if (!lacks_places() || !resident->is_keeping_place.exchange(false)) continue;
    resident->has_lost_place = true;
    --running_;
  }
}

void Scheduler::update_hints() noexcept {
  set_if_changed(has_free_place_, running_ < max_running_ && !is_stopping_);
  set_if_changed(lacks_spinners_, spinners_.size() < max_spinners_);
  set_if_changed(has_idle_cores_, spinners_.size() + running_ <= max_spinners_);
}

bool Scheduler::has_runnable() const noexcept {
  return has_runnable_.load(std::memory_order_relaxed) ||
         (owns_current_thread() && current_worker->has_next_task);
}

int Scheduler::running_tasks() const noexcept {
  return running_ - static_cast<int>(std::ranges::count_if(spinners_, &Worker::is_between_tasks) +
                                     std::ranges::count_if(residents_, &Worker::is_between_tasks));
}

void Scheduler::add_to(AgentStats& stats) {
  const Lock lock(mutex_);
  stats.queued_handlers = tasks_.size();
  stats.running_handlers = running_tasks();
  stats.waiting_handlers = waiting_;
}

int Scheduler::exhausted_places() {
  const Lock lock(mutex_);
  const int running = running_tasks();
  return running >= max_running_ ? running : 0;
}

std::optional<std::uint64_t> Scheduler::activity_if_idle() {
  const Lock lock(mutex_);
  if (tasks_.empty() && running_ + waiting_ == ignored_) return posted_;
  // A place that is only kept must be free for the next look.
  set_if_changed(is_place_wanted_, true);
  return std::nullopt;
}

bool Scheduler::owns_current_thread() const noexcept {
  return current_worker != nullptr && &current_worker->scheduler == this;
}

core::Tracer* Scheduler::tracer_of_this_thread() noexcept {
  const Worker* self = Worker::of_this_thread();
  return self != nullptr ? self->scheduler.tracer_.get() : nullptr;
}

bool Scheduler::is_polling() noexcept { return current_worker != nullptr && current_worker->is_polling; }

Scheduler::Observing::Observing(WaitObserver* observer) noexcept : self_(current_worker) {
  if (self_ != nullptr) self_->observer = observer;
}

Scheduler::Observing::~Observing() {
  if (self_ != nullptr) self_->observer = nullptr;
}

core::Time Scheduler::Observing::start_of_task() const noexcept {
  return self_ != nullptr ? self_->now : core::Time();
}

[[gnu::hot, gnu::noinline]] void Scheduler::end_soon(Next next) noexcept {
  Worker* self = Worker::of_this_thread();
  if (self == nullptr || self->wait_depth != 0 || !std::exchange(self->has_stepped_aside, false)) return;
  if (self->is_resident && next == Next::request) return self->take_source_back();
  Scheduler& scheduler = self->scheduler;
  Lock lock(scheduler.mutex_);
  if ((!self->sources.has_candidate() && next == Next::request) || !self->become_spinner()) return;
  lock.unlock();
  self->sources.acquire_candidate();
  lock.lock();
  if (self->sources.empty() && next == Next::request) return self->step_aside(lock);
  lock.unlock();
  self->go_away(core::Clock::now());
}

void Scheduler::restart_timing() noexcept {
  if (current_worker != nullptr && current_worker->has_stepped_aside)
    current_worker->now = core::Clock::now();
}

[[gnu::hot]] void Scheduler::take_task(Worker& self, Lock& lock) {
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

void Scheduler::begin_place(Worker& self) noexcept {
  self.is_capped = true;
  ++running_;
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
  self.attend();
  --waiting_;
  if (task && !is_stopping_ && !can_spare(ThreadPool::kSparesForOthers)) {
    tasks_.push(std::move(task));
    return false;
  }
  if (task) begin(std::move(task), true, self);
  return true;
}

// What has blocked one short task, such as a lock, may well block those of other kinds.
bool Scheduler::is_short(const RunTime* kind, const Worker& self) const noexcept {
  return kind != nullptr && kind->is_short() && self.now >= wary_until_.load(std::memory_order_relaxed);
}

void Scheduler::on_tick(core::Time now, Tick tick) {
  poller_->tick_sources(now);
  PollSet unattended;
  Lock lock(mutex_);
  // Whoever goes away after this has looked at it starts the tick again. A spinner would at once.
  if (tick == Tick::of_timer && spinners_.empty()) is_guarding_ = false;
  for (std::vector<Worker*>* workers : {&spinners_, &residents_}) {
    for (std::size_t i = workers->size(); i-- != 0;) step_in_for(*(*workers)[i], now, unattended);
  }
  const bool tries_again = std::exchange(is_short_of_threads_, false);
  tries_again || is_guarding_ ? poller_->start_ticking() : poller_->stop_ticking_unless_wanted();
  // The timer has woken a worker already.
  if (tick == Tick::early) announce_work();
  lock.unlock();
  unattended.release_all();
}

void Scheduler::step_in_for(Worker& worker, core::Time now, PollSet& unattended) {
  core::Time since = worker.away_since;
  if (since == core::kNever) return;
  if (since > now - kUnattended || worker.is_replying.load(std::memory_order_relaxed) ||
      !worker.away_since.compare_exchange_strong(since, core::kNever)) {
    if (!is_guarding_) is_guarding_ = true;
    return;
  }
  // Further tasks of this kind then need not wait for a tick each.
  worker.run_time->forget();
  wary_until_.store(now + kWary, std::memory_order_relaxed);
  worker.take_handed();
  unattended.add(worker.sources.take_all());
  worker.stop_attending();
}

void Scheduler::start_guarding() noexcept {
  const Lock lock(mutex_);
  is_guarding_ = true;
  poller_->start_ticking();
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
