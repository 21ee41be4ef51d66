// Who reads a link's connection: a worker, a caller that waits for a result, or nobody. Whenever the link's
// lock is free, a connection without an owner is armed to wake a worker. Calls need that lock.
//
// With calls in both directions a worker and a caller may both own it, and the worker then lets the caller
// poll. A caller in a quick run of calls keeps a *lease* between them, since arming costs more than a call
// does. The tick takes that back.
#pragma once

#include <atomic>
#include <cassert>
#include <cstdint>
#include <optional>

#include <tensorcall/detail/pending.h>

#include "rpc/progress/connection_sleep.h"

namespace tensorcall::rpc {

class Ownership {
 public:
  // A thread that waits for `result`. It lies on that thread's stack.
  struct Caller {
    const detail::Pending& result;
    ConnectionSleep& sleep;
  };

  bool has_worker() const noexcept { return has_worker_; }
  // Returns false if another worker has it, or a caller is blocked on it.
  bool take_for_worker() noexcept;
  void release_by_worker() noexcept {
    assert(has_worker_);
    has_worker_ = false;
  }

  // A hint, which needs no lock.
  bool has_caller() const noexcept { return caller() != nullptr; }
  bool has_blocked_caller() const noexcept { return has_caller() && caller()->sleep.is_on(); }
  bool is_owner(const Caller& one) const noexcept { return caller() == &one; }
  bool is_leased() const noexcept { return is_leased_; }
  // The caller that had it, if any, no longer does.
  void take(Caller& next) noexcept {
    if (has_blocked_caller()) caller()->sleep.wake();
    caller_.store(&next, std::memory_order_relaxed);
  }
  // Before a caller writes a request for which it will wait. The peer may take the core and reply before the
  // write returns, and an armed connection would then wake a worker in vain.
  void expect_reply(std::optional<PolledConnection>& connection) const {
    if (connection && !has_blocked_caller()) connection->disarm();
  }
  // For a caller that leaves its call to the workers.
  void release(const Caller& one) noexcept;
  // For one that has its result at `now`. It may keep a lease.
  void release_or_lease(const Caller& one, core::Time now, PolledConnection& connection);
  // Something has happened that a worker must see to.
  void end_lease() noexcept {
    is_leased_ = false;
    run_began_ = core::kNever;
  }
  // For a caller that blocks on the connection. Its run goes on.
  void suspend_lease() noexcept { is_leased_ = false; }
  // Returns whether it wants the next tick too.
  bool on_tick(core::Time now) noexcept;

  // Comes last before the lock is released. It arms or disarms the connection, or tells a blocked caller of a
  // change.
  void settle(std::optional<PolledConnection>& connection) {
    if (has_blocked_caller()) [[unlikely]] {
      assert(!has_worker_ && !is_leased_);
      ConnectionSleep& sleep = caller()->sleep;
      return connection && !caller()->result.ready() ? sleep.keep_armed(*connection) : sleep.wake();
    }
    if (connection) has_worker_ || has_caller() || is_leased_ ? connection->disarm() : connection->arm();
  }

 private:
  Caller* caller() const noexcept { return caller_.load(std::memory_order_relaxed); }

  bool has_worker_ = false;
  std::atomic<Caller*> caller_{nullptr};
  bool is_leased_ = false;
  bool expects_tick_ = false;
  // Of the waits that have followed each other closely, with nothing else on the connection.
  core::Time run_began_ = core::kNever;
  core::Time last_wait_ended_;
};

}  // namespace tensorcall::rpc
