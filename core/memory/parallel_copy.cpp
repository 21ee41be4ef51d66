#include "core/memory/parallel_copy.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <system_error>

#include <tensorcall/detail/copy.h>

#include "core/os/futex.h"

namespace tensorcall::core {
namespace {

using namespace std::chrono_literals;

// Longer than a piece takes, and than the gap between two steps of a transfer.
constexpr Duration kSpin = 40us;
// A piece that takes this long was held up by a thread that wants the core. The caller then copies alone for
// a multiple of the time that it lost, which bounds the share of such losses.
constexpr Duration kPreemptedAfter = 500us;
constexpr int kBackOffFactor = 10;
constexpr Duration kMaxBackOff = 100ms;
constexpr Duration kIdleTimeout = 2s;

template <class Condition>
bool spin_until(Condition condition) noexcept {
  for (const Time end = after(kSpin); !condition();) {
    if (Clock::now() >= end) return false;
  }
  return true;
}

// Those that the current thread may use, but is not on.
cpu_set_t other_cores() noexcept {
  cpu_set_t cores{};
  ::sched_getaffinity(0, sizeof cores, &cores);
  CPU_CLR(::sched_getcpu(), &cores);
  return cores;
}

}  // namespace

ParallelCopier::~ParallelCopier() {
  state_ = stopping;
  futex_wake(state_, 1);
  if (thread_.joinable()) thread_.join();
}

void ParallelCopier::run(std::span<const Copy> pieces) noexcept {
  if (!taken_.exchange(true, std::memory_order_acquire)) {
    if (Clock::now() >= alone_until_) {
      pieces_ = pieces.data() + pieces.size();
      unfinished_ = static_cast<std::uint32_t>(pieces.size());
      unclaimed_ = static_cast<std::uint32_t>(pieces.size());
      wake_helper();
      while (copy_one()) {
      }
      await_pieces();
      pieces = {};
    }
    taken_.store(false, std::memory_order_release);
  }
  for (const Copy& piece : pieces) detail::copy_around_cache(piece.to, piece.from, piece.size);
}

// The kernel would often wake the thread on this core, since the peer spins on the next one.
void ParallelCopier::wake_helper() noexcept {
  if (state_ == awake) return;
  const cpu_set_t cores = other_cores();
  const std::uint32_t before = state_.exchange(awake);
  if (before == absent) {
    if (thread_.joinable()) thread_.join();
    try {
      if (CPU_COUNT(&cores) != 0) thread_ = std::thread([this] { run_helper(); });
    } catch (const std::system_error&) {
      // The caller copies alone.
    }
  }
  if (!thread_.joinable()) {
    state_ = absent;
    alone_until_ = after(kMaxBackOff);
    return;
  }
  ::pthread_setaffinity_np(thread_.native_handle(), sizeof cores, &cores);
  futex_wake(state_, 1);
}

// A claimed piece keeps its `run` from returning, so `pieces_` is that run's.
bool ParallelCopier::copy_one() noexcept {
  std::uint32_t left = unclaimed_;
  do {
    if (left == 0) return false;
  } while (!unclaimed_.compare_exchange_weak(left, left - 1));
  const Copy& piece = *(pieces_ - left);
  detail::copy_around_cache(piece.to, piece.from, piece.size);
  if (--unfinished_ == 0 && awaited_) futex_wake(unfinished_, 1);
  return true;
}

void ParallelCopier::await_pieces() noexcept {
  if (spin_until([&] { return unfinished_ == 0; })) return;
  const Time start = Clock::now();
  awaited_ = true;
  for (std::uint32_t left = unfinished_; left != 0; left = unfinished_) futex_wait(unfinished_, left);
  awaited_ = false;
  const Duration lost = Clock::now() - start;
  if (lost > kPreemptedAfter) alone_until_ = after(std::min(kBackOffFactor * lost, kMaxBackOff));
}

void ParallelCopier::run_helper() noexcept {
  ::pthread_setname_np(::pthread_self(), "tc-copy");
  // Between two steps it holds no piece, so it can let a thread that has just woken go first.
  const auto copy_or_yield = [&] {
    if (copy_one()) return true;
    ::sched_yield();
    return false;
  };
  do {
    while (spin_until(copy_or_yield)) {
    }
  } while (sleep_until_needed());
}

// Returns false if the thread should exit.
bool ParallelCopier::sleep_until_needed() noexcept {
  std::uint32_t state = awake;
  if (!state_.compare_exchange_strong(state, asleep)) return false;
  const Time deadline = after(kIdleTimeout);
  while (unclaimed_ == 0 && state_ == asleep && futex_wait(state_, asleep, deadline)) {
  }
  const State next = unclaimed_ != 0 ? awake : absent;
  state = asleep;
  return state_.compare_exchange_strong(state, next) ? next == awake : state == awake;
}

}  // namespace tensorcall::core
