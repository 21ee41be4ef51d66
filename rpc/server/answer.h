// The part of an incoming call that lasts until it is answered, which may be after its handler has returned.
// Thread-safe. The last reference must not go under the link's lock.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include <tensorcall/served_call.h>

#include "core/os/clock.h"
#include "rpc/flow/overdrafts.h"
#include "rpc/message/encoded.h"
#include "rpc/message/failure.h"
#include "rpc/references/references.h"
#include "rpc/server/registry.h"
#include "rpc/stats/call_stats.h"

namespace tensorcall::rpc {

class Link;

class Answer final : public detail::Invocation, public Scheduler::WaitObserver {
 public:
  // Makes an answer the current thread's, for as long as its handler runs.
  class Serving {
   public:
    explicit Serving(Answer& answer) noexcept;
    Serving(const Serving&) = delete;
    Serving& operator=(const Serving&) = delete;
    ~Serving();

    static void end_early() noexcept;
  };

  // `function` is null if none has the preamble's id.
  Answer(std::shared_ptr<Link> link, const Function* function, const serde::Preamble& preamble,
         std::uint64_t charge) noexcept;
  ~Answer() override;

  // For a blocking call that the current thread makes: how long its own caller will still wait.
  static Duration time_left_on_this_thread() noexcept;

  Link& link() const noexcept { return *link_; }
  bool is_one_way() const noexcept { return one_way_; }
  const Function* function() const noexcept { return function_; }
  // Only of a call whose handler has started.
  const std::string& function_name() const noexcept { return function_->name; }
  std::uint64_t function_id() const noexcept { return function_id_; }

  void reply(const Value& result, detail::Guard guard) noexcept override;
  // The same in two steps, for a call that `wants_result`. The first copies what could change, takes no
  // link's lock, and throws if the result cannot be sent.
  bool wants_result() const noexcept;
  Encoded encode(const Value& result, detail::Guard guard) const;
  void reply(Encoded& result) noexcept;
  // The second, for a thread that must not wait for the peer to read. `then` runs once it is written.
  void reply_without_waiting(Encoded result, std::unique_ptr<Task> then) noexcept;
  // Between the two, if the second does not follow at once. Returns what to refuse the call with if the link
  // has no room for the result. Takes no lock.
  std::optional<Failure> park(const Encoded& result);

  void fail(const std::exception_ptr& error) noexcept override { refuse(Failure::from(error)); }
  void refuse(const Failure& failure) noexcept;

  bool cancelled() const noexcept override;
  Duration remaining() const noexcept override;
  int caller() const noexcept override;
  // Relaxed: it stands for no other data.
  void cancel() noexcept { cancelled_.store(true, std::memory_order_relaxed); }

  // These are for the thread that runs the handler. The lock is that of the call's subject.
  void hold_value(std::shared_ptr<ValueLock> lock) noexcept { value_lock_ = std::move(lock); }
  bool holds_value() const noexcept { return value_lock_ != nullptr; }
  void release_value() noexcept;
  bool is_fetch() const noexcept;

  // The handler's work goes on after it has returned, as a coroutine's does. So the request holds its credit
  // until it is answered, or `free_credit`, which any thread may call.
  void keep_credit() noexcept { keeps_credit_ = true; }
  void free_credit() noexcept;

  void on_wait() noexcept override;
  void on_handler_end() noexcept;

  // For the link's table, which lists it until it is answered, unless it is one-way.
  const std::uint64_t id;
  Answer* next = nullptr;
  Timing timing;
  // For Overdrafts, under the link's lock.
  Overdrafts::Standing standing = Overdrafts::Standing::in_line;
  // Null unless the result stays here, as the value of a reference. Set before the handler runs.
  std::unique_ptr<const References::Maker> maker;

 private:
  template <class T>
  T swap(std::atomic<T>& word, std::type_identity_t<T> value) noexcept;
  bool claim() noexcept;
  bool claim_for_result() noexcept;
  void send(Encoded& result);
  void send(const Failure& failure) noexcept;

  const std::shared_ptr<Link> link_;
  const Function* const function_;
  const std::uint64_t function_id_;
  const core::Time deadline_;
  const bool one_way_;
  std::atomic<std::uint64_t> credit_;
  std::atomic<bool> answered_{false};
  std::atomic<bool> cancelled_{false};
  std::shared_ptr<ValueLock> value_lock_;
  std::atomic<std::int64_t> parked_bytes_{0};
  bool has_waited_with_value_ = false;
  bool keeps_credit_ = false;
};

}  // namespace tensorcall::rpc
