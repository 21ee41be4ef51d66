// The agent's threads. One of them, the leader, polls the connections and then runs what it received, so that
// a call crosses no thread. Another takes over as soon as the leader waits in the library, and within about a
// millisecond if it is merely slow. Thread-safe.
//
// Any handler or continuation may block, and a new thread may not be had. So neither gets the last free
// thread, which keeps replies, deadlines and heartbeats going, and a handler does not get the last but one,
// since handlers may be waiting for continuations.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include <tensorcall/stats.h>

#include "core/os/timer.h"
#include "core/trace/tracer.h"
#include "rpc/progress/poller.h"
#include "rpc/progress/task_queue.h"

namespace tensorcall::rpc {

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

  // Marks the current thread as waiting in the library, if it is one of a scheduler's. Scopes may nest.
  class Waiting {
   public:
    Waiting() noexcept;
    Waiting(const Waiting&) = delete;
    Waiting& operator=(const Waiting&) = delete;
    ~Waiting();
  };

  // Within this scope, the current task counts as running even while it waits. A leader gives up the lead as
  // soon as another task is due.
  class StillRunning {
   public:
    StillRunning() noexcept;
    StillRunning(const StillRunning&) = delete;
    StillRunning& operator=(const StillRunning&) = delete;
    ~StillRunning();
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

  // Tasks that wait in the library have a thread each, and only `max_waiting` bounds those.
  Scheduler(std::shared_ptr<Poller> poller, int max_running, std::size_t max_waiting = 4096);

  // For tasks that take turns at one lock, such as Python's. While those end quickly, more threads would only
  // slow them. Before `start`.
  void expect_shared_lock() noexcept { tasks_share_a_lock_ = true; }
  // Before `start`. It may be null.
  void trace_with(std::shared_ptr<core::Tracer> tracer) noexcept { tracer_ = std::move(tracer); }
  // Throws Error if the first threads cannot start.
  void start(core::EventLoop& loop);
  // Runs what is queued, and waits for the threads. After this, a task runs on the thread that posts it.
  void stop();

  // For handlers and continuations, which are capped.
  void post(std::unique_ptr<Task> task) noexcept;
  // For the agent's own short tasks, which run first and regardless of the cap.
  void post_urgent(std::unique_ptr<Task> task) noexcept;

  bool runs_one_at_a_time() const noexcept { return max_running_ == 1; }
  // A hint.
  bool has_queued() const noexcept { return queued_.load(std::memory_order_relaxed); }
  // If no handler or continuation is queued, running or waiting: how many there have been.
  std::optional<std::uint64_t> activity_if_idle();

  void add_to(AgentStats& stats);

  // That of the scheduler whose thread this is, or null.
  static core::Tracer* tracer_of_this_thread() noexcept;
  bool owns_current_thread() const noexcept;
  // For the task on the current thread. Null ends it.
  static void observe_wait(WaitObserver* observer) noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Thread {
    std::thread handle;
    std::condition_variable summons;
    bool is_resting = true;
  };
  using Threads = std::list<Thread>;

  void enqueue(TaskQueue& queue, std::unique_ptr<Task> task) noexcept;
  void work(Threads::iterator thread);
  void lead(Worker& self, Lock& lock);
  bool run_one(Worker& self, Lock& lock);
  void run(std::unique_ptr<Task> task, Worker& self, Lock& lock);
  bool make_do(Worker& self, Lock& lock);
  bool await_summons(Threads::iterator thread, Lock& lock);
  std::size_t thread_count() const noexcept { return active_.size() + resting_.size(); }
  bool can_spare(std::size_t others) noexcept;
  void replace_leader(std::size_t helpers) noexcept;
  void relieve_leader() noexcept;
  void recruit() noexcept;
  bool start_thread() noexcept;
  void keep_ticking() noexcept;
  void check_leader();

  const std::shared_ptr<Poller> poller_;
  const int max_running_;
  const std::size_t max_threads_;
  bool tasks_share_a_lock_ = false;
  std::shared_ptr<core::Tracer> tracer_;

  std::mutex mutex_;
  TaskQueue tasks_;
  TaskQueue urgent_;
  std::atomic<bool> queued_{false};
  int running_ = 0;
  int waiting_ = 0;
  std::uint64_t posted_ = 0;

  Worker* leader_ = nullptr;
  // Whether the leader has left the poller to run tasks, and when.
  bool leader_busy_ = false;
  core::Time busy_since_;
  // Ticks only while tasks keep coming.
  std::optional<core::Timer> watchdog_;
  bool ticking_ = false;
  std::uint64_t ended_since_tick_ = 0;

  Threads active_;
  // The last to rest is the first to be summoned, so that light work does not keep a burst's threads alive.
  Threads resting_;
  Threads exited_;
  std::condition_variable thread_exited_;
  // Threads that are inside a handler or a continuation.
  std::size_t occupied_ = 0;
  // A thread could not start since the last tick.
  bool short_of_threads_ = false;
  // Since when the queue has stood still for that reason.
  std::optional<core::Time> starved_since_;
  bool stopping_ = false;
  bool stopped_ = false;
};

}  // namespace tensorcall::rpc
