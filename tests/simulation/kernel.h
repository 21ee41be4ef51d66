// The scheduler and the clock of a simulation. Threads are real, but only one runs at a time, and the seed
// decides which. So the simulation's own state needs no locks, as long as it is sound at each system call.
#pragma once

#include <poll.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "tests/simulation/random.h"

namespace tensorcall::simulation {

using namespace std::chrono_literals;

using Duration = std::chrono::nanoseconds;
// The time since the simulation began.
using Time = Duration;
inline constexpr Time kNever = Time::max();

// A preempted thread now and then stays away for this long, as it does on a busy machine.
inline constexpr Duration kLongestStall = 3ms;

struct Span {
  bool overlaps(const Span& other) const { return begin <= other.end && other.begin <= end; }

  Time begin;
  Time end;
};

namespace kernel {

// Makes the calling thread the first of the simulation. Passing `limit` is a failure.
void start(std::uint64_t seed, Time limit, bool verbose);
// Whether the calling thread is one of the simulation.
bool is_active() noexcept;

Time now() noexcept;
Random& random() noexcept;
// A hash of every switch between threads so far, and of its time.
std::uint64_t schedule_hash() noexcept;

// The clock jumps when no thread can run. `watcher` hears of each jump, and of whether a thread had work to
// do then but was stalled. It must not block.
void watch_jumps(std::function<void(Span jump, bool has_stalled_thread)> watcher);

// Prints a line if the run is verbose.
void trace(const std::string& line);
// Prints the cause, and ends the process with the status 1.
[[noreturn]] void fail(const std::string& cause);

// A thread belongs to the simulated process of the thread that started it, until it enters a new one.
int current_process() noexcept;
int enter_new_process(std::string name);
// A process that is frozen until kNever is dead.
void freeze(int process, Time until);
Time frozen_until(int process);
// The real processor time that its threads have used so far. No seed decides this.
Duration processor_time(int process);

// From now on, threads seldom give way unless they block, and never stall.
void preempt_seldom() noexcept;
// Lets a little time pass, and perhaps another thread run.
void preempt();
void yield();
// Blocks until `wake` names the key, and returns false if the deadline comes first.
bool wait(const void* key, const char* what, Time deadline = kNever);
void wake(const void* key, int count = INT32_MAX);
void sleep_until(Time time);
inline void sleep_for(Duration duration) { sleep_until(now() + duration); }

// While one exists, this thread gives way only if it blocks.
class NoPreemption {
 public:
  NoPreemption() noexcept;
  NoPreemption(const NoPreemption&) = delete;
  NoPreemption& operator=(const NoPreemption&) = delete;
  ~NoPreemption();
};

// The rest is for system_calls.cpp.

struct Thread;
Thread* add_thread();
// The new thread calls this first. It leaves the simulation once its thread-local objects are destroyed.
void begin_thread(Thread* thread);
void await_exit(Thread* thread);
void name_thread(const char* name);

// Simulated processes share the library's global locks, so a frozen thread runs on while another process
// waits for a lock that it holds.
void on_locked(const void* lock);
void on_unlocked(const void* lock);
void await_unlock(const void* lock);

void await_descriptors(std::span<const pollfd> descriptors, Time deadline);
// A descriptor may have become ready.
void on_descriptor_change() noexcept;
// Adds to the eventfd at `first`, and then at each interval unless that is zero. kNever stops the timer.
void set_timer(int eventfd, Time first, Duration interval = {});

}  // namespace kernel
}  // namespace tensorcall::simulation
