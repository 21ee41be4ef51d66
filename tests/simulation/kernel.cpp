#include "tests/simulation/kernel.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "tests/simulation/real.h"

namespace tensorcall::simulation::kernel {

struct Thread {
  int id = 0;
  int process = 0;
  std::string name = "user";
  // The real futex on which it waits for its turn.
  std::atomic<std::uint32_t> has_turn{0};
  bool has_exited = false;
  bool is_stalled = false;
  int no_preemption = 0;
  // Of its processor time, once it has run.
  std::optional<clockid_t> clock;

  // It can run from this time on.
  Time ready_at{};
  const char* waits_for = "its turn";
  const void* key = nullptr;
  std::span<const pollfd> descriptors;

  std::vector<const void*> locks;
  const void* lock_wanted_elsewhere = nullptr;
};

namespace {

struct Process {
  std::string name;
  Time frozen_until{};
  Duration used_by_exited_threads{};
};

struct Timer {
  int process;
  Time next;
  Duration interval;
};

struct State {
  Random random;
  Time limit;
  bool verbose;
  int preempt_one_in = random.pick({3, 20, 100, 400});
  int stall_one_in = random.pick({1000, 10'000, 1'000'000});

  Time now{};
  std::uint64_t hash = 0;
  int threads_started = 0;
  std::vector<Thread*> threads;
  std::vector<Process> processes = {{"simulation"}};
  std::map<int, Timer> timers;
  bool descriptors_changed = false;
  std::function<void(Span, bool)> on_jump;
  pthread_key_t exit_key{};
};

// Threads call this out of turn, so it must not be looked up on first use: two of them would meet in the
// guard of that variable, which waits on a futex of the simulation.
auto* const real_syscall = REAL(syscall);

State* state = nullptr;
thread_local constinit Thread* self = nullptr;

double seconds(Time time) { return std::chrono::duration<double>(time).count(); }

Duration used_by(const Thread& thread) {
  timespec time{};
  if (thread.clock) REAL(clock_gettime)(*thread.clock, &time);
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

Time runs_at(const Thread& thread) {
  if (thread.lock_wanted_elsewhere != nullptr) return thread.ready_at;
  return std::max(thread.ready_at, frozen_until(thread.process));
}

[[noreturn]] void fail_with_threads(std::string cause) {
  for (const Thread* thread : state->threads) {
    if (frozen_until(thread->process) == kNever) continue;
    cause += fmt::format("\n  {}, thread {} ({}), waits for {}", state->processes[thread->process].name,
                         thread->id, thread->name, thread->waits_for);
  }
  fail(cause);
}

// Returns when the next is due.
Time fire_timers() {
  Time next = kNever;
  for (auto& [descriptor, timer] : state->timers) {
    if (std::max(timer.next, frozen_until(timer.process)) <= state->now) {
      const bool repeats = timer.interval != Duration::zero();
      const auto count = repeats ? (state->now - timer.next) / timer.interval + 1 : 1;
      timer.next = repeats ? timer.next + count * timer.interval : kNever;
      REAL(eventfd_write)(descriptor, count);
      state->descriptors_changed = true;
    }
    next = std::min(next, std::max(timer.next, frozen_until(timer.process)));
  }
  return next;
}

// Polling an epoll set takes none of its events.
void wake_for_descriptors() {
  std::vector<pollfd> all;
  for (const Thread* thread : state->threads)
    all.insert(all.end(), thread->descriptors.begin(), thread->descriptors.end());
  if (REAL(poll)(all.data(), all.size(), 0) <= 0) return;
  auto result = all.begin();
  for (Thread* thread : state->threads) {
    const auto end = result + std::ssize(thread->descriptors);
    if (std::any_of(result, end, [](const pollfd& each) { return each.revents != 0; })) {
      thread->ready_at = {};
      thread->descriptors = {};
    }
    result = end;
  }
}

bool is_stalled(const Thread* thread) {
  return thread->is_stalled && frozen_until(thread->process) != kNever;
}

Thread& choose_thread() {
  while (true) {
    Time next = fire_timers();
    if (std::exchange(state->descriptors_changed, false)) wake_for_descriptors();
    Thread* chosen = nullptr;
    int ready = 0;
    for (Thread* thread : state->threads) {
      const Time time = runs_at(*thread);
      next = std::min(next, time);
      if (time <= state->now && state->random.one_in(++ready)) chosen = thread;
    }
    if (next == kNever) fail_with_threads("deadlock: no thread can run again");
    if (std::max(next, state->now) > state->limit) fail_with_threads("hang: the program does not end");
    if (chosen != nullptr) return *chosen;
    if (state->on_jump) state->on_jump({state->now, next}, std::ranges::any_of(state->threads, is_stalled));
    state->now = next;
  }
}

void give_turn(Thread& next) {
  state->hash = Random(state->hash ^ (state->now.count() * 1024 + next.id)).next();
  next.has_turn.store(1, std::memory_order_release);
  real_syscall(SYS_futex, &next.has_turn, FUTEX_WAKE_PRIVATE, 1);
}

void await_turn() {
  while (self->has_turn.exchange(0, std::memory_order_acquire) == 0)
    real_syscall(SYS_futex, &self->has_turn, FUTEX_WAIT_PRIVATE, 0, nullptr);
}

void block_until(Time time, const char* what) {
  const int saved_errno = errno;
  self->ready_at = time;
  self->waits_for = what;
  if (Thread& next = choose_thread(); &next != self) {
    give_turn(next);
    await_turn();
  }
  errno = saved_errno;
}

// The first round only asks for a second, so that the destructors of other keys still run in turn.
void end_thread(void* round) {
  if (round != self) {
    ::pthread_setspecific(state->exit_key, self);
    return;
  }
  self->has_exited = true;
  state->processes[self->process].used_by_exited_threads += used_by(*self);
  wake(self);
  std::erase(state->threads, self);
  Thread& next = choose_thread();
  self = nullptr;
  give_turn(next);
}

}  // namespace

void start(std::uint64_t seed, Time limit, bool verbose) {
  // From here on, memory comes from the simulation's own heap.
  static Thread first;
  self = &first;
  state = new State{.random = Random(seed), .limit = limit, .verbose = verbose, .threads = {self}};
  ::pthread_key_create(&state->exit_key, end_thread);
}

bool is_active() noexcept { return self != nullptr; }
Time now() noexcept { return state->now; }
Random& random() noexcept { return state->random; }
std::uint64_t schedule_hash() noexcept { return state->hash; }

void watch_jumps(std::function<void(Span, bool)> watcher) { state->on_jump = std::move(watcher); }

void trace(const std::string& line) {
  if (!state->verbose) return;
  std::printf("%10.6f %s/%d: %s\n", seconds(now()), state->processes[self->process].name.c_str(), self->id,
              line.c_str());
  std::fflush(stdout);
}

void fail(const std::string& cause) {
  std::printf("at %.6f s: %s\n", seconds(now()), cause.c_str());
  std::fflush(stdout);
  ::_exit(1);
}

int current_process() noexcept { return self->process; }

int enter_new_process(std::string name) {
  state->processes.push_back({std::move(name)});
  return self->process = static_cast<int>(state->processes.size()) - 1;
}

void freeze(int process, Time until) {
  state->processes[process].frozen_until = std::max(until, frozen_until(process));
}

Time frozen_until(int process) { return state->processes[process].frozen_until; }

Duration processor_time(int process) {
  Duration used = state->processes[process].used_by_exited_threads;
  for (const Thread* thread : state->threads) {
    if (thread->process == process) used += used_by(*thread);
  }
  return used;
}

void preempt_seldom() noexcept {
  state->preempt_one_in = 400;
  state->stall_one_in = INT32_MAX;
}

void preempt() {
  state->now += 300ns;
  if (self->no_preemption != 0) return;
  if (state->random.one_in(state->stall_one_in)) {
    self->is_stalled = true;
    block_until(now() + state->random.up_to(kLongestStall), "its turn");
    self->is_stalled = false;
  } else if (state->random.one_in(state->preempt_one_in)) {
    block_until(now(), "its turn");
  }
}

void yield() {
  state->now += state->random.up_to(40us);
  block_until(now(), "its turn");
}

bool wait(const void* key, const char* what, Time deadline) {
  self->key = key;
  block_until(deadline, what);
  return std::exchange(self->key, nullptr) == nullptr;
}

void wake(const void* key, int count) {
  const std::size_t size = state->threads.size();
  // Linux promises no order among waiters.
  const std::size_t first = count == 1 ? state->random.below(size) : 0;
  for (std::size_t i = 0; i < size && count > 0; ++i) {
    Thread& thread = *state->threads[(first + i) % size];
    if (thread.key != key) continue;
    thread.key = nullptr;
    thread.ready_at = {};
    --count;
  }
}

void sleep_until(Time time) { block_until(time, "the end of a sleep"); }

NoPreemption::NoPreemption() noexcept { ++self->no_preemption; }
NoPreemption::~NoPreemption() { --self->no_preemption; }

Thread* add_thread() {
  return state->threads.emplace_back(new Thread{.id = ++state->threads_started, .process = self->process});
}

void begin_thread(Thread* thread) {
  self = thread;
  await_turn();
  ::pthread_getcpuclockid(::pthread_self(), &self->clock.emplace());
  ::pthread_setspecific(state->exit_key, state);
}

void await_exit(Thread* thread) {
  while (!thread->has_exited) wait(thread, "a thread's exit");
}

void name_thread(const char* name) { self->name = name; }

void on_locked(const void* lock) { self->locks.push_back(lock); }

void on_unlocked(const void* lock) {
  if (const auto held = std::ranges::find(self->locks, lock); held != self->locks.end())
    self->locks.erase(held);
  if (self->lock_wanted_elsewhere == lock) self->lock_wanted_elsewhere = nullptr;
  wake(lock);
}

void await_unlock(const void* lock) {
  for (Thread* thread : state->threads) {
    if (thread->process != self->process && std::ranges::count(thread->locks, lock) != 0)
      thread->lock_wanted_elsewhere = lock;
  }
  wait(lock, "a lock");
}

void await_descriptors(std::span<const pollfd> descriptors, Time deadline) {
  self->descriptors = descriptors;
  block_until(deadline, "a descriptor");
  self->descriptors = {};
}

void on_descriptor_change() noexcept { state->descriptors_changed = true; }

void set_timer(int eventfd, Time first, Duration interval) {
  state->timers.erase(eventfd);
  if (first != kNever) state->timers.emplace(eventfd, Timer{self->process, first, interval});
}

}  // namespace tensorcall::simulation::kernel
