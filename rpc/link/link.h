// The connection to one peer, and the calls over it in both directions. A link exists before its connection
// does, and calls wait in its backlog until then.
//
// Its parts each have their own state, and share its one lock. Nothing that a user wrote, not even a deleter
// or a log sink, runs under that.
#pragma once

#include <atomic>
#include <cassert>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/transport.h>

#include "core/os/yielding_mutex.h"
#include "rpc/client/outgoing_calls.h"
#include "rpc/link/control_stream.h"
#include "rpc/link/liveness.h"
#include "rpc/link/ownership.h"
#include "rpc/link/sent_references.h"
#include "rpc/progress/spin_policy.h"
#include "rpc/server/incoming_calls.h"
#include "rpc/stats/link_stats.h"

namespace tensorcall::rpc {

class Engine;

// What the peer said in the handshake that it accepts.
struct PeerLimits {
  std::uint64_t credit_bytes = 0;
  Limits limits;
  Duration heartbeat_timeout = kNoTimeout;
  // For LinkStats::set_tags.
  std::uint64_t own_tag = 0;
  std::uint64_t peer_tag = 0;
};

class Link final : public Pollable, public std::enable_shared_from_this<Link> {
 public:
  using Control = ControlCallbacks;

  // `peer` names the peer in messages.
  Link(std::shared_ptr<Engine> engine, std::string peer, int peer_rank, Control control,
       std::uint64_t peer_incarnation);

  // Any thread may call these.

  Engine& engine() const noexcept { return *engine_; }
  const std::string& peer() const noexcept { return peer_; }
  int peer_rank() const noexcept { return peer_rank_; }
  std::uint64_t peer_incarnation() const noexcept { return peer_incarnation_; }
  bool is_for_control() const noexcept { return control_.is_used(); }
  // Whether the peer is a client, which has no rank.
  bool is_for_client() const noexcept { return peer_rank_ < 0 && !is_for_control(); }
  bool closed() const noexcept { return closed_.load(std::memory_order_relaxed); }
  // Null if the agent is not traced.
  core::Tracer* tracer() const noexcept { return stats_.tracer(); }

  OutgoingCalls& outgoing() noexcept { return outgoing_; }
  IncomingCalls& incoming() noexcept { return incoming_; }
  Liveness& liveness() noexcept { return liveness_; }

  void attach(std::unique_ptr<Connection> connection, const PeerLimits& peer_limits,
              transport::BulkRoutes routes = {}) noexcept;
  // Fails every call with a PeerLostError that gives the reason.
  void close(const std::string& reason) noexcept;
  // These arrive in order.
  void send_control(std::string_view message) noexcept;
  // About once a second.
  void maintain() noexcept;
  void add_stats(PeerStats& stats, StatsByFunction& by_function) noexcept;

  // Whether there has been a connection, and so a `peer_intake`.
  bool has_peer_limits() const noexcept { return has_peer_limits_.load(std::memory_order_acquire); }
  const Intake& peer_intake() const noexcept { return peer_intake_; }
  // For copies that are made for this link. It is empty until there is a connection.
  const Connection::Allocator& send_allocator() const noexcept;

  // As a Waiter. Returns whether the result is ready.
  bool wait(detail::Pending& result, Duration timeout) noexcept;
  // The same, for as long as the peer goes on taking bytes.
  void wait_while_writing(detail::Pending& result) noexcept;
  // Copies what is unsent of a held frame, and lets go of the lock after each step.
  void detach(std::uint64_t ticket) noexcept;

  // Runs `work` under the lock. If it throws, the link closes.
  template <class Work>
  void locked(Work&& work) noexcept {
    mutex_.lock();
    run_and_unlock(work);
  }
  // The same, unless another thread has the lock or wants it.
  template <class Work>
  void if_unlocked(Work&& work) noexcept {
    if (mutex_.try_lock()) run_and_unlock(work);
  }

  // These are for the parts, under the lock.

  // What is destroyed, or logged, once the lock is released.
  struct AfterUnlock {
    std::vector<Frame> frames;
    std::vector<std::string> warnings;
    std::unique_ptr<Connection> connection;
    std::vector<std::unique_ptr<Task>> tasks;
  };
  [[gnu::noinline]] AfterUnlock& after_unlock();
  // For a call that has ended, which may hold the last reference to a result.
  void release_after_unlock(detail::Ref<Call> call) noexcept {
    call->next = finished_;
    finished_ = call.leak();
  }
  bool is_lock_wanted() const noexcept { return mutex_.wanted(); }

  std::optional<PolledConnection>& connection() noexcept {
    assert(mutex_.is_held());
    return connection_;
  }
  Ownership& ownership() noexcept { return ownership_; }
  SentReferences& references() noexcept { return references_; }
  LinkStats& stats() noexcept { return stats_; }
  const std::string& close_reason() const noexcept { return close_reason_; }
  SpinBudget& callers_budget() noexcept { return callers_budget_; }
  Duration full_spin() const noexcept;

  // Writes on, and takes in what has come.
  Found pump() { return tracer() == nullptr ? move_frames() : traced_pump(); }
  // Returns whether the connection is done with the frame.
  bool transmit(serde::Preamble& preamble, Frame& frame, bool more);
  // Sends a message that has no body.
  [[gnu::noinline]] void notify(serde::Kind kind, std::uint64_t id, std::uint64_t function = 0);
  [[gnu::cold]] void shut(const std::string& reason) noexcept;

 private:
  template <class Work>
  void run_and_unlock(Work&& work) noexcept {
    try {
      work();
    } catch (const std::exception& error) {
      shut(error.what());
    }
    unlock();
  }
  [[gnu::noinline]] void unlock() noexcept;
  [[gnu::noinline]] void finish_unlocking(std::unique_ptr<AfterUnlock> rest) noexcept;

  Found poll(Cause cause) noexcept override;
  bool acquire(bool is_spinning) noexcept override;
  void release(bool was_silent) noexcept override;
  Duration spin_budget() const noexcept override { return workers_budget_.of(full_spin()); }
  bool is_in_memory() const noexcept override { return has_peer_limits() && is_in_memory_; }
  Found sleep_on(ConnectionSleep& sleep, core::Time until, bool& is_acquired) noexcept override;
  bool on_tick(core::Time now) noexcept override;

  Found move_frames();
  [[gnu::cold]] Found traced_pump();
  [[gnu::noinline]] void retire_written();
  void receive(const serde::Preamble& preamble, Frame& frame);
  [[gnu::noinline]] void receive_notice(const serde::Preamble& preamble, const Frame& frame);

  const std::shared_ptr<Engine> engine_;
  const std::string peer_;
  const int peer_rank_;
  const std::uint64_t peer_incarnation_;

  core::YieldingMutex mutex_;
  std::optional<PolledConnection> connection_;
  std::string close_reason_;
  std::uint64_t write_steps_ = 0;
  std::vector<Frame> written_;
  std::unique_ptr<AfterUnlock> after_unlock_;
  Call* finished_ = nullptr;

  // Written once. Release and acquire: the flag publishes the other three.
  Intake peer_intake_;
  Connection::Allocator send_allocator_;
  bool is_in_memory_ = false;
  std::atomic<bool> has_peer_limits_{false};
  // Written under the lock, and read without it as hints.
  std::atomic<bool> closed_{false};
  std::atomic<std::uint64_t> last_bytes_sent_{0};

  Ownership ownership_;
  SpinBudget callers_budget_;
  SpinBudget workers_budget_;
  ControlStream control_;
  const Intake intake_ = intake_of(*this);
  LinkStats stats_;
  Liveness liveness_{*this};
  SentReferences references_{*this};
  OutgoingCalls outgoing_{*this};
  IncomingCalls incoming_;
};

}  // namespace tensorcall::rpc
