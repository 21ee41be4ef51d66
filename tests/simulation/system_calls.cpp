// Takes the place of the C library's functions that block, tell the time or are random, for this program and
// every library in it. Outside a simulation they do what they always do.
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdarg>
#include <map>

#include "tests/simulation/kernel.h"
#include "tests/simulation/real.h"

// A replacement has all the parameters of its original, and few need them all.
#pragma GCC diagnostic ignored "-Wunused-parameter"

// The label gives the function the C library's name, without redeclaring that.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define REPLACE(result, name, parameters, arguments)                                \
  static result simulated_##name parameters;                                        \
  [[gnu::visibility("default")]] result replaced_##name parameters __asm__(#name);  \
  result replaced_##name parameters {                                               \
    return kernel::is_active() ? simulated_##name arguments : REAL(name) arguments; \
  }                                                                                 \
  static result simulated_##name parameters
// NOLINTEND(bugprone-macro-parentheses)

namespace tensorcall::simulation {
namespace {

// What every clock shows when the simulation begins.
constexpr Duration kEpoch = 1'000'000s;
constexpr Duration kCoarseTick = 4ms;
constexpr int kCores = 4;

Duration to_duration(const timespec& time) {
  return std::chrono::seconds(time.tv_sec) + Duration(time.tv_nsec);
}

timespec to_timespec(Duration duration) { return {duration / 1s, (duration % 1s).count()}; }

bool is_endless(const timespec* time) { return time == nullptr || time->tv_sec > 1'000'000'000; }
Time absolute(const timespec* time) { return is_endless(time) ? kNever : to_duration(*time) - kEpoch; }
Time relative(const timespec* time) { return is_endless(time) ? kNever : kernel::now() + to_duration(*time); }
Time in_milliseconds(int timeout) { return timeout < 0 ? kNever : kernel::now() + timeout * 1ms; }

int fail_with(int error) {
  errno = error;
  return -1;
}

// Futexes and condition variables may wake for no reason.
bool wait_or_wake_early(const void* key, const char* what, Time deadline) {
  return kernel::random().one_in(200) || kernel::wait(key, what, deadline);
}

template <class Lock>
int acquire(Lock* lock, int (*try_lock)(Lock*)) {
  while (try_lock(lock) != 0) kernel::await_unlock(lock);
  kernel::on_locked(lock);
  return 0;
}

int wait_on_condition(pthread_cond_t* condition, pthread_mutex_t* mutex, Time deadline) {
  kernel::preempt();
  REAL(pthread_mutex_unlock)(mutex);
  kernel::on_unlocked(mutex);
  const bool woken = wait_or_wake_early(condition, "a condition variable", deadline);
  acquire(mutex, REAL(pthread_mutex_trylock));
  return woken ? 0 : ETIMEDOUT;
}

template <class Ask>
int poll_until(std::span<const pollfd> descriptors, Time deadline, Ask ask) {
  kernel::preempt();
  while (true) {
    if (const int ready = ask(); ready != 0 || kernel::now() >= deadline) return ready;
    kernel::await_descriptors(descriptors, deadline);
  }
}

int poll_descriptors(pollfd* descriptors, nfds_t count, Time deadline) {
  return poll_until({descriptors, count}, deadline, [&] { return REAL(poll)(descriptors, count, 0); });
}

int poll_set(int set, epoll_event* events, int most, Time deadline) {
  const pollfd readable{.fd = set, .events = POLLIN};
  return poll_until({&readable, 1}, deadline, [&] { return REAL(epoll_wait)(set, events, most, 0); });
}

template <class Result>
Result after_descriptor_change(Result result) {
  kernel::on_descriptor_change();
  kernel::preempt();
  return result;
}

long futex(const std::uint32_t* word, int operation, std::uint32_t value, const timespec* timeout) {
  kernel::preempt();
  const int command = operation & FUTEX_CMD_MASK;
  if (command == FUTEX_WAKE || command == FUTEX_WAKE_BITSET) {
    kernel::wake(word, static_cast<int>(value));
    kernel::preempt();
    return 0;
  }
  if (command != FUTEX_WAIT && command != FUTEX_WAIT_BITSET) kernel::fail("an unknown futex operation");
  if (*word != value) return fail_with(EAGAIN);
  const Time deadline = command == FUTEX_WAIT ? relative(timeout) : absolute(timeout);
  return wait_or_wake_early(word, "a futex", deadline) ? 0 : fail_with(ETIMEDOUT);
}

void fill_randomly(void* bytes, std::size_t size) {
  for (std::uint8_t& byte : std::span(static_cast<std::uint8_t*>(bytes), size))
    byte = static_cast<std::uint8_t>(kernel::random().next());
}

std::map<pthread_t, kernel::Thread*> threads_by_handle;

}  // namespace

// Time.

REPLACE(int, clock_gettime, (clockid_t clock, timespec* time), (clock, time)) {
  kernel::preempt();
  const Duration now = kEpoch + kernel::now();
  *time = to_timespec(clock == CLOCK_MONOTONIC_COARSE ? now - now % kCoarseTick : now);
  return 0;
}

REPLACE(int, clock_getres, (clockid_t clock, timespec* step), (clock, step)) {
  *step = to_timespec(clock == CLOCK_MONOTONIC_COARSE ? kCoarseTick : 1ns);
  return 0;
}

REPLACE(int, clock_nanosleep, (clockid_t clock, int flags, const timespec* time, timespec* left),
        (clock, flags, time, left)) {
  kernel::sleep_until((flags & TIMER_ABSTIME) != 0 ? absolute(time) : relative(time));
  return 0;
}

REPLACE(int, nanosleep, (const timespec* time, timespec* left), (time, left)) {
  return simulated_clock_nanosleep(CLOCK_MONOTONIC, 0, time, left);
}

// An eventfd is read just as a timerfd is, and the flags have the same values.
REPLACE(int, timerfd_create, (int clock, int flags), (clock, flags)) { return ::eventfd(0, flags); }

REPLACE(int, timerfd_settime, (int timer, int flags, const itimerspec* setting, itimerspec* old),
        (timer, flags, setting, old)) {
  kernel::preempt();
  pollfd expired{.fd = timer, .events = POLLIN};
  if (eventfd_t count = 0; REAL(poll)(&expired, 1, 0) > 0) ::eventfd_read(timer, &count);
  const timespec* first = to_duration(setting->it_value) == Duration::zero() ? nullptr : &setting->it_value;
  kernel::set_timer(timer, (flags & TFD_TIMER_ABSTIME) != 0 ? absolute(first) : relative(first),
                    to_duration(setting->it_interval));
  return 0;
}

// Threads.

REPLACE(int, pthread_create,
        (pthread_t * handle, const pthread_attr_t* attributes, void* (*run)(void*), void* argument),
        (handle, attributes, run, argument)) {
  struct Start {
    kernel::Thread* thread;
    void* (*run)(void*);
    void* argument;
  };
  auto* const start = new Start{kernel::add_thread(), run, argument};
  const auto begin = [](void* given) {
    const Start& own = *static_cast<Start*>(given);
    kernel::begin_thread(own.thread);
    return own.run(own.argument);
  };
  if (REAL(pthread_create)(handle, attributes, begin, start) != 0) kernel::fail("cannot start a thread");
  threads_by_handle[*handle] = start->thread;
  kernel::preempt();
  return 0;
}

REPLACE(int, pthread_join, (pthread_t handle, void** result), (handle, result)) {
  kernel::await_exit(threads_by_handle.at(handle));
  return REAL(pthread_join)(handle, result);
}

// The system reuses a detached thread's handle whenever that has really exited, which no seed decides.
REPLACE(int, pthread_detach, (pthread_t handle), (handle)) { return 0; }

REPLACE(int, pthread_setname_np, (pthread_t handle, const char* name), (handle, name)) {
  if (handle == ::pthread_self()) kernel::name_thread(name);
  return 0;
}

REPLACE(int, sched_yield, (), ()) {
  kernel::yield();
  return 0;
}

REPLACE(int, sched_getcpu, (), ()) { return 0; }

REPLACE(int, sched_getaffinity, (pid_t process, std::size_t size, cpu_set_t* cores), (process, size, cores)) {
  CPU_ZERO_S(size, cores);
  for (int core = 0; core < kCores; ++core) CPU_SET_S(core, size, cores);
  return 0;
}

// Locks.

REPLACE(int, pthread_mutex_lock, (pthread_mutex_t * mutex), (mutex)) {
  kernel::preempt();
  return acquire(mutex, REAL(pthread_mutex_trylock));
}

REPLACE(int, pthread_mutex_trylock, (pthread_mutex_t * mutex), (mutex)) {
  kernel::preempt();
  const int error = REAL(pthread_mutex_trylock)(mutex);
  if (error == 0) kernel::on_locked(mutex);
  return error;
}

REPLACE(int, pthread_mutex_unlock, (pthread_mutex_t * mutex), (mutex)) {
  const int error = REAL(pthread_mutex_unlock)(mutex);
  kernel::on_unlocked(mutex);
  kernel::preempt();
  return error;
}

// These do not preempt, so that the schedule does not depend on the release of OpenSSL, which takes many.
REPLACE(int, pthread_rwlock_rdlock, (pthread_rwlock_t * lock), (lock)) {
  return acquire(lock, ::pthread_rwlock_tryrdlock);
}

REPLACE(int, pthread_rwlock_wrlock, (pthread_rwlock_t * lock), (lock)) {
  return acquire(lock, ::pthread_rwlock_trywrlock);
}

REPLACE(int, pthread_rwlock_unlock, (pthread_rwlock_t * lock), (lock)) {
  kernel::on_unlocked(lock);
  return REAL(pthread_rwlock_unlock)(lock);
}

// A second thread would block inside the C library, where the kernel does not see it.
REPLACE(int, pthread_once, (pthread_once_t * once, void (*run)()), (once, run)) {
  const kernel::NoPreemption alone;
  return REAL(pthread_once)(once, run);
}

REPLACE(int, pthread_cond_wait, (pthread_cond_t * condition, pthread_mutex_t* mutex), (condition, mutex)) {
  return wait_on_condition(condition, mutex, kNever);
}

REPLACE(int, pthread_cond_timedwait,
        (pthread_cond_t * condition, pthread_mutex_t* mutex, const timespec* time),
        (condition, mutex, time)) {
  return wait_on_condition(condition, mutex, absolute(time));
}

REPLACE(int, pthread_cond_clockwait,
        (pthread_cond_t * condition, pthread_mutex_t* mutex, clockid_t clock, const timespec* time),
        (condition, mutex, clock, time)) {
  return wait_on_condition(condition, mutex, absolute(time));
}

REPLACE(int, pthread_cond_signal, (pthread_cond_t * condition), (condition)) {
  kernel::wake(condition, 1);
  kernel::preempt();
  return 0;
}

REPLACE(int, pthread_cond_broadcast, (pthread_cond_t * condition), (condition)) {
  kernel::wake(condition);
  kernel::preempt();
  return 0;
}

// Like the original, it reads six arguments however few it was given.
[[gnu::visibility("default")]] long replaced_syscall(long number, ...) __asm__("syscall");
[[gnu::no_sanitize_address]] long replaced_syscall(long number, ...) {
  std::array<long, 6> given{};
  std::va_list list;
  va_start(list, number);
  for (long& each : given) each = va_arg(list, long);
  va_end(list);
  if (kernel::is_active() && number == SYS_futex) {
    return futex(reinterpret_cast<const std::uint32_t*>(given[0]), static_cast<int>(given[1]),
                 static_cast<std::uint32_t>(given[2]), reinterpret_cast<const timespec*>(given[3]));
  }
  // Newer releases of libuv would change their epoll sets through it, unseen.
  if (kernel::is_active() && number == SYS_io_uring_setup) return fail_with(ENOSYS);
  return REAL(syscall)(number, given[0], given[1], given[2], given[3], given[4], given[5]);
}

// Descriptors.

REPLACE(int, poll, (pollfd * descriptors, nfds_t count, int timeout), (descriptors, count, timeout)) {
  return poll_descriptors(descriptors, count, in_milliseconds(timeout));
}

REPLACE(int, ppoll, (pollfd * descriptors, nfds_t count, const timespec* timeout, const sigset_t* mask),
        (descriptors, count, timeout, mask)) {
  return poll_descriptors(descriptors, count, relative(timeout));
}

REPLACE(int, epoll_wait, (int set, epoll_event* events, int most, int timeout),
        (set, events, most, timeout)) {
  return poll_set(set, events, most, in_milliseconds(timeout));
}

REPLACE(int, epoll_pwait, (int set, epoll_event* events, int most, int timeout, const sigset_t* mask),
        (set, events, most, timeout, mask)) {
  return poll_set(set, events, most, in_milliseconds(timeout));
}

REPLACE(int, epoll_ctl, (int set, int operation, int descriptor, epoll_event* event),
        (set, operation, descriptor, event)) {
  return after_descriptor_change(REAL(epoll_ctl)(set, operation, descriptor, event));
}

REPLACE(ssize_t, write, (int descriptor, const void* bytes, std::size_t size), (descriptor, bytes, size)) {
  return after_descriptor_change(REAL(write)(descriptor, bytes, size));
}

REPLACE(int, eventfd_write, (int descriptor, eventfd_t count), (descriptor, count)) {
  return after_descriptor_change(REAL(eventfd_write)(descriptor, count));
}

REPLACE(int, close, (int descriptor), (descriptor)) {
  kernel::set_timer(descriptor, kNever);
  return after_descriptor_change(REAL(close)(descriptor));
}

REPLACE(int, socket, (int family, int type, int protocol), (family, type, protocol)) {
  kernel::fail("an agent has asked for a socket, but may only use the simulated network");
}

// Randomness.

REPLACE(int, getentropy, (void* bytes, std::size_t size), (bytes, size)) {
  fill_randomly(bytes, size);
  return 0;
}

REPLACE(ssize_t, getrandom, (void* bytes, std::size_t size, unsigned flags), (bytes, size, flags)) {
  fill_randomly(bytes, size);
  return static_cast<ssize_t>(size);
}

// This is what libstdc++'s std::random_device calls, which would ask the processor.
[[gnu::visibility("default")]] unsigned replaced_random_device() __asm__("_ZNSt13random_device9_M_getvalEv");
unsigned replaced_random_device() {
  unsigned bits = 0;
  return ::getentropy(&bits, sizeof bits) == 0 ? bits : 0;
}

}  // namespace tensorcall::simulation
