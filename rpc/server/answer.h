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
#include "rpc/stream/item_sender.h"
#include "rpc/waits/marks.h"

namespace tensorcall::rpc {

class Link;
struct LinePosition;

class Answer : public detail::Invocation, public Scheduler::WaitObserver {
 public:
  // Makes an answer the current thread's, for as long as its handler runs.
  class Serving {
   public:
    explicit Serving(Answer& answer) noexcept;
    Serving(const Serving&) = delete;
    Serving& operator=(const Serving&) = delete;
    ~Serving() { slot_ = nullptr; }

    static void end_early() noexcept;

   private:
    Answer*& slot_;
  };

  // Lends the turn of a call's object, for a blocking call that its method makes. The lender may be null.
  class Lending {
   public:
    explicit Lending(Answer* lender) noexcept;
    Lending(const Lending&) = delete;
    Lending& operator=(const Lending&) = delete;
    ~Lending();

   private:
    Answer* lender_ = nullptr;
  };

  // `function` is null if none has the preamble's id.
  Answer(std::shared_ptr<Link> link, const Function* function, const serde::Preamble& preamble,
         std::uint64_t charge) noexcept;
  ~Answer() override;

  // That of this thread's handler, or null.
  static Answer* on_this_thread() noexcept;
  // For a blocking call that its handler makes: how long its own caller will still wait, and the chain that
  // the call continues, or 0.
  Duration time_left() const noexcept;
  std::uint64_t open_chain() const noexcept { return is_answered() ? 0 : turns.chain; }
  // The call whose marks and key stand for this one's handler: itself, or the first of a batch.
  virtual Answer& listed() noexcept { return *this; }
  std::uint64_t key() const noexcept;
  Link& link() const noexcept { return *link_; }
  bool is_one_way() const noexcept { return one_way_; }
  bool is_answered() const noexcept { return answered_.load(std::memory_order_relaxed); }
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
  // Both steps, in that way.
  void reply_without_waiting(const Value& result) noexcept;
  // Between the two, if the second does not follow at once. Returns what to refuse the call with if the link
  // has no room for the result. Takes no lock.
  std::optional<Failure> park(const Encoded& result);

  void fail(const std::exception_ptr& error) noexcept override { refuse(Failure::from(error)); }
  virtual void refuse(const Failure& failure) noexcept;
  // Runs what decodes the arguments and invokes the handler, and answers with what that throws.
  template <class Work>
  void run_handler(Work work) noexcept {
    try {
      work();
    } catch (...) {
      refuse_to_start();
    }
  }
  // Whether it stands for the calls of a batch. Its result is then copied by `reply` alone.
  virtual bool is_batch() const noexcept { return false; }

  bool begin_stream() noexcept override;
  detail::AfterItem send_item(const Value& item) noexcept override;
  // The same for an item from `encode`.
  detail::AfterItem send_item(Encoded& item) noexcept;
  // In place of an item that cannot be sent. The stream ends with this, whatever the reply is.
  detail::AfterItem fail_item(Failure failure) noexcept;
  void pause(std::unique_ptr<Task> resume) noexcept override;

  bool cancelled() const noexcept override;
  Duration remaining() const noexcept override;
  int caller() const noexcept override;
  // Under the link's lock. Relaxed: it stands for no other data.
  void cancel() noexcept {
    cancelled_.store(true, std::memory_order_relaxed);
    if (items) items->on_close();
  }

  void keep_turns() noexcept override { keeps_turns_ = true; }
  void release_turns(bool ends_task = false) noexcept;
  bool is_fetch() const noexcept;

  // The handler's work goes on after it has returned, as a coroutine's does. So the request holds its credit
  // until it is answered, or `free_credit`, which any thread may call.
  void keep_credit() noexcept { keeps_credit_ = true; }
  void free_credit() noexcept;

  void on_wait() noexcept override { free_credit(); }
  void on_handler_end() noexcept;

  // For the link's table, which lists it until it is answered, or for its list of one-way calls.
  const std::uint64_t id;
  Answer* next = nullptr;
  // Null unless it is in that list.
  Answer** listed_at = nullptr;
  Timing timing;
  HandlerMarks marks;
  // For Overdrafts, under the link's lock.
  Overdrafts::CreditState credit_state = Overdrafts::CreditState::in_line;
  std::uint64_t queue;
  // Null unless it is in line. It belongs to the link's OrderedRequests.
  LinePosition* position = nullptr;
  // The hash of the reference through which it is made, or 0.
  std::uint64_t subject = 0;
  // Null unless the caller has asked for a stream.
  const std::unique_ptr<ItemSender> items;

  // These are set before the handler runs.
  Overload* overload = nullptr;
  TurnClaim turns;
  // Null unless the result stays here, as the value of a reference.
  std::unique_ptr<const References::Maker> maker;

 protected:
  // Whether this is the answer that counts.
  bool claim() noexcept;

 private:
  template <class T>
  T swap(std::atomic<T>& word, std::type_identity_t<T> value) noexcept;
  void on_answered() noexcept {
    if (keeps_turns_.load(std::memory_order_relaxed)) release_turns();
  }
  [[gnu::cold]] void refuse_to_start() noexcept;
  bool claim_for_result() noexcept;
  [[gnu::noinline]] Encoded keep(const Value& result) const;
  [[gnu::noinline]] void prepare_parts(Frame& frame, const Value& result, detail::Guard guard) const;
  void send(Encoded& result);
  void send(const Failure& failure) noexcept;

  const std::shared_ptr<Link> link_;
  const Function* const function_;
  const std::uint64_t function_id_;
  const core::Time deadline_;
  const bool one_way_;
  const bool has_destination_;
  std::atomic<std::uint64_t> credit_;
  std::atomic<bool> answered_{false};
  std::atomic<bool> cancelled_{false};
  std::atomic<std::int64_t> parked_bytes_{0};
  std::atomic<bool> keeps_turns_{false};
  bool keeps_credit_ = false;
  bool is_listed_one_way_ = one_way_;
};

}  // namespace tensorcall::rpc
