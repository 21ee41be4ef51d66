// The agent's threads, its workers. An idle one sleeps in the poller. One that is woken reads a connection,
// runs what it has read, and then spins or sleeps on that connection for a while. So a call crosses no
// thread, and as many handlers run as there is work. Thread-safe.
//
// A worker is *attentive* if it will look at the queue within a tick, and only if none is does a new task
// wake one. Before a task that may take long, a worker *steps aside*: it arms its connections, and stops
// being attentive. A task that is known to be short runs without that, and the tick steps in if it does not
// end.
//
// Between short tasks a spinner *keeps its place* among the running ones, until another task wants it. What
// it reads meanwhile goes into a queue of its own, so that busy workers write to no shared memory. A worker
// that may not spin becomes a *resident*: it keeps its place too, and sleeps on its one connection. It leaves
// that unarmed during a short task, as a spinner does.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include <tensorcall/stats.h>

#include "core/trace/tracer.h"
#include "rpc/progress/poller.h"
#include "rpc/progress/run_time.h"
#include "rpc/progress/task_queue.h"
#include "rpc/progress/thread_pool.h"

namespace tensorcall::rpc {

class PollSet;
struct Worker;

class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  // Told when the task that it belongs to first waits in the library.
  class WaitObserver {
   public:
    virtual void on_wait() noexcept = 0;

   protected:
    ~WaitObserver() = default;
  };

  // Marks the current thread as waiting in the library, if it is a worker. Scopes may nest.
  class Waiting {
   public:
    // Whether its task goes on counting towards the cap meanwhile. The outermost scope decides.
    enum class Place : std::uint8_t { given_up, kept };

    explicit Waiting(Place place = Place::given_up) noexcept;
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();

   private:
    Worker* const self_;
    bool gives_up_place_ = false;
  };

  // Has the task on the current thread tell an observer, which may be null.
  class Observing {
   public:
    explicit Observing(WaitObserver* observer) noexcept;
    Observing(const Observing&) = delete;
    Observing& operator=(const Observing&) = delete;
    ~Observing();

    // About when the task began. This reads no clock.
    core::Time start_of_task() const noexcept;

   private:
    Worker* const self_;
  };

  // Marks the current thread as writing a reply, after `end_soon` if that ends its task. A small one wakes a
  // peer, which may take the core. So the time says nothing about the task's kind, and the tick has no reason
  // to step in.
  class Replying {
   public:
    Replying(bool ends_task, bool is_small) noexcept;
    Replying(const Replying&) = delete;
    Replying& operator=(const Replying&) = delete;
    ~Replying();

   private:
    Worker* self_ = nullptr;
    core::Time start_;
  };

  // Keeps the agent from looking idle while a handler's work goes on elsewhere, as in an asyncio loop.
  class Unfinished {
   public:
    explicit Unfinished(std::shared_ptr<Scheduler> scheduler) noexcept;
    Unfinished(const Unfinished&) = delete;
    Unfinished& operator=(const Unfinished&) = delete;
    ~Unfinished();

   private:
    const std::shared_ptr<Scheduler> scheduler_;
  };

  // The opposite, within a task that serves a client: the agent may look idle while that runs.
  class Ignored {
   public:
    explicit Ignored(Scheduler& scheduler) noexcept;
    Ignored(const Ignored&) = delete;
    Ignored& operator=(const Ignored&) = delete;
    ~Ignored() { --count_; }

   private:
    std::atomic<int>& count_;
  };

  // Tasks that wait in the library have a thread each, and only `max_waiting` bounds those.
  Scheduler(std::shared_ptr<Poller> poller, int max_running, std::size_t max_waiting = 4096);

  // For tasks that take turns at one lock, such as Python's. While those end quickly, more threads would only
  // slow them. Before `start`.
  void expect_shared_lock() noexcept;
  // Before `start`. It may be null.
  void trace_with(std::shared_ptr<core::Tracer> tracer) noexcept { tracer_ = std::move(tracer); }
  // Throws Error if the first threads cannot start.
  void start();
  // Runs what is queued, and waits for the threads. After this, a task runs on the thread that posts it.
  void stop();

  // For handlers and continuations, which are capped.
  void post(std::unique_ptr<Task> task) noexcept;
  // The same, but one that `only_posts_others` runs at once.
  void post_or_run(std::unique_ptr<Task> task) noexcept {
    task->only_posts_others() ? task->run() : post(std::move(task));
  }
  // For the agent's own tasks, which run first and regardless of the cap.
  void post_urgent(std::unique_ptr<Task> task) noexcept;

  // For a thread that sleeps or yields in each call, and holds no lock. Where cores are short, doing the
  // tick's work costs less than waking a worker for it.
  void tick_early(core::Time now) {
    if (poller_->takes_tick(now)) on_tick(now, Tick::early);
  }

  bool runs_one_at_a_time() const noexcept { return max_running_ == 1; }
  // A hint: whether a queued task could start, or this thread has one to go on with.
  bool has_runnable() const noexcept;
  // If no handler or continuation is queued, running or waiting: how many there have been.
  std::optional<std::uint64_t> activity_if_idle();
  bool has_ignored_tasks() const noexcept { return ignored_ != 0; }

  void add_to(AgentStats& stats);
  // How many capped tasks run, if no more may start, and otherwise 0.
  int exhausted_places();

  bool owns_current_thread() const noexcept;
  // That of the scheduler whose thread this is, or null.
  static core::Tracer* tracer_of_this_thread() noexcept;
  // Whether this thread is a worker that is polling. No code of the user's may run then.
  static bool is_polling() noexcept;

  // These two are for the task on the current thread, if there is one.
  // It has only a few microseconds left to run. Its worker becomes attentive again already, so that the next
  // task wakes no other.
  enum class Next : std::uint8_t { request, own_successor };
  static void end_soon(Next next) noexcept;
  // Its time so far, such as a wait for a shared lock, says nothing about its kind.
  static void restart_timing() noexcept;

 private:
  friend struct Worker;
  using Lock = ThreadPool::Lock;

  [[gnu::noinline]] void enqueue(TaskQueue& queue, std::unique_ptr<Task> task, Worker* self) noexcept;
  void announce_work() noexcept;
  bool is_place_wanted() const noexcept { return is_place_wanted_.load(std::memory_order_relaxed); }
  bool lacks_places() const noexcept { return running_ + (tasks_.empty() ? 0 : 1) > max_running_; }
  [[gnu::cold]] void take_back_places() noexcept;
  void update_hints() noexcept;
  int running_tasks() const noexcept;
  void take_task(Worker& self, Lock& lock);
  void begin(std::unique_ptr<Task> task, bool is_capped, Worker& self) noexcept;
  void begin_place(Worker& self) noexcept;
  [[gnu::cold]] bool shed_or_begin(Worker& self, Lock& lock);
  enum class Tick : std::uint8_t { of_timer, early };
  [[gnu::noinline]] void on_tick(core::Time now, Tick tick);
  void step_in_for(Worker& worker, core::Time now, PollSet& unattended);
  [[gnu::noinline]] void start_guarding() noexcept;

  bool is_short(const RunTime* kind, const Worker& self) const noexcept;
  bool can_spare(std::size_t others) noexcept;
  [[gnu::cold]] bool start_thread() noexcept;

  const std::shared_ptr<Poller> poller_;
  const int max_running_;
  // These three are set before `start`.
  Duration short_run_;
  std::size_t max_spinners_;
  bool shares_lock_ = false;
  std::shared_ptr<core::Tracer> tracer_;
  RunTime of_continuations_;
  RunTime of_urgent_tasks_;
  // These are hints, which every busy worker reads and which are written only when they change.
  std::atomic<bool> has_runnable_{false};
  std::atomic<bool> is_place_wanted_{false};
  std::atomic<bool> has_free_place_{false};
  // Whether one more worker that has a place may spin, after a short task and after a long one.
  std::atomic<bool> lacks_spinners_{true};
  std::atomic<bool> has_idle_cores_{true};
  // The tick is on for the sake of workers that are away. This and their `away_since` are sequentially
  // consistent, so a tick that stops either sees such a worker, or is started again by it.
  std::atomic<bool> is_guarding_{false};
  // Until then no task counts as short.
  std::atomic<core::Time> wary_until_{};

  // What every task changes lies in one cache line with the lock.
  alignas(128) core::BriefMutex mutex_;
  // With the places that are kept.
  int running_ = 0;
  int attentive_ = 0;
  bool has_rung_ = false;
  std::uint64_t posted_ = 0;
  ThreadPool threads_;

  TaskQueue tasks_;
  TaskQueue urgent_;
  int waiting_ = 0;
  // Among those that run or wait. It needs no lock.
  std::atomic<int> ignored_{0};
  // The attentive workers that may spin, and that run all short tasks.
  std::vector<Worker*> spinners_;
  std::vector<Worker*> residents_;
  // A thread could not start since the last tick.
  bool is_short_of_threads_ = false;
  // Since when the queue has stood still for that reason.
  std::optional<core::Time> starved_since_;
  bool is_stopping_ = false;
  bool has_stopped_ = false;
};

}  // namespace tensorcall::rpc
