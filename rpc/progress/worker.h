// One thread of a scheduler: it runs tasks, and between them spins on its connections or sleeps. Only the
// scheduler uses it, and on the worker's own thread except as said.
#pragma once

#include <atomic>
#include <memory>

#include "core/os/fork.h"
#include "rpc/progress/poll_set.h"
#include "rpc/progress/scheduler.h"

namespace tensorcall::rpc {

inline thread_local constinit Worker* current_worker = nullptr;

struct Worker {
  using Lock = ThreadPool::Lock;

  // A task that forks leaves a copy of its thread in the child, where it works for no scheduler.
  static Worker* of_this_thread() noexcept {
    return current_worker != nullptr && !current_worker->lineage.forked() ? current_worker : nullptr;
  }

  // The thread's whole life.
  void work(ThreadPool::Handle thread);

  // These need the scheduler's lock.
  void attend() noexcept;
  void stop_attending() noexcept;
  [[gnu::noinline]] void step_aside(Lock& lock) noexcept;
  bool become_spinner();
  void count_as_poller(bool does) noexcept;
  void take_handed();
  void share_own_tasks() noexcept;
  void give_up_place() noexcept;
  // These two enclose a task for which it leaves its sources unarmed. The second returns false if the tick
  // has taken them, and it must then take the scheduler's lock next. Neither needs that lock.
  void go_away(core::Time time) noexcept;
  bool come_back() noexcept { return away_since.exchange(core::kNever) != core::kNever; }
  void take_source_back();
  // A hint, for any thread.
  bool is_between_tasks() const noexcept { return is_keeping_place.load(std::memory_order_relaxed); }

  // The steps of `work`.
  void run(Lock& lock);
  bool run_task(Lock& lock);
  void run_and_time_task();
  bool find_task_in_place();
  void begin_in_place(std::unique_ptr<Task> next) noexcept;
  bool spin(Lock& lock);
  [[gnu::noinline]] void poll_between_tasks(Lock& lock);
  bool sleep(Lock& lock);
  [[gnu::noinline]] void hand_over(Lock& lock);
  [[gnu::noinline]] void reside(Lock& lock);
  void leave_sources(Lock& lock);
  bool sleep_as_resident(ConnectionSleep& sleep);
  bool run_as_resident();
  bool suits_lone_spinner() const noexcept;
  bool has_short_task() const noexcept { return scheduler.is_short(run_time, *this); }

  Scheduler& scheduler;
  core::Lineage lineage;
  // Its last reading of the clock.
  core::Time now = core::Clock::now();
  // While it is away, the scheduler's lock guards these three.
  PollSet sources;
  // The short tasks that it has read while it had a place, and how many tasks it has begun in that place.
  TaskQueue own;
  std::uint64_t own_begun = 0;
  bool is_polling = false;
  core::Time last_poll;

  // The task that it is about to run, and the state of the one that it is running.
  std::unique_ptr<Task> task;
  RunTime* run_time = nullptr;
  // It has a place. This is written under the scheduler's lock.
  bool is_capped = false;
  bool has_next_task = false;
  // Becoming attentive ends this. Only its own thread does that.
  bool is_resident = false;
  // Of a resident: the request came within a tick of the last reply, and it has gone away during the task.
  bool has_busy_caller = false;
  bool is_away_as_resident = false;
  bool has_read_several = false;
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
  // This one may also be written while it sleeps as a resident.
  bool has_lost_place = false;

  // When it left its sources for a short task. Whichever of it and the tick first puts back kNever has them
  // then.
  std::atomic<core::Time> away_since{core::kNever};
  // It is between tasks. A resident's place belongs to whoever clears this.
  std::atomic<bool> is_keeping_place{false};
  // It will be back as soon as it has a core. A hint.
  std::atomic<bool> is_replying{false};
  // Sources that other workers have passed on. Under the lock, and the flag is a hint.
  PollSet::Sources handed;
  std::atomic<bool> has_handed{false};
};

}  // namespace tensorcall::rpc
