// What all of an agent's links share: threads, functions, memory and timers. Thread-safe. Futures and
// responders keep it alive, but after `stop` it has no threads or connections.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tensorcall/agent.h>

#include "core/device/device_parts.h"
#include "core/memory/buffer_pool.h"
#include "core/os/timer.h"
#include "core/trace/logger.h"
#include "rpc/link/link.h"
#include "rpc/message/capture.h"
#include "rpc/message/encoded.h"
#include "rpc/progress/scheduler.h"
#include "rpc/server/registry.h"
#include "rpc/stream/item_receiver.h"
#include "rpc/waits/inquiries.h"

namespace tensorcall::rpc {

class Engine : public std::enable_shared_from_this<Engine> {
 public:
  // Returns the link that leads to a call's peer now. Any thread may call it until `stop`.
  using FindLink = std::function<std::shared_ptr<Link>()>;

  using Stage = std::function<void(Frame&, core::Staging)>;

  // Gets the ids of threads and the keys of coroutines' calls, and whether frames are wanted. Returns a list
  // with a dict for each, as in python/tensorcall/_stacks.py, or else text that says why it cannot.
  using ReadStacks = std::function<Value(const std::vector<std::uint64_t>&, bool)>;

  // `stage` readies a frame's device buffers for the links' connections.
  Engine(const Options& options, Stage stage);

  // Before `start`, if references are to be counted.
  void count_with(std::shared_ptr<References> references) noexcept { references_ = std::move(references); }
  // Before any call, if C++ handlers are to get batches on a GPU.
  void stack_with(core::StackOnDevice stack) noexcept { stack_on_device_ = std::move(stack); }
  // Before `start`, if requests may come through a relay. `fetch` runs as an urgent task.
  void relay_with(FetchRelayed fetch) noexcept { fetch_relayed_ = std::move(fetch); }
  // Before `start`, if the handlers are Python's. `read` runs as an urgent task.
  void read_stacks_with(ReadStacks read) noexcept { read_stacks_ = std::move(read); }
  // Starts the threads. `trim` is called about once a second, until `close`.
  void start(core::EventLoop& loop, std::function<void()> trim);
  // Fails every call, and starts no more handlers.
  void close(const std::string& reason);
  // After `close`. Runs the continuations that are due, and waits for the running handlers.
  void stop();
  bool closing() const noexcept { return closing_.load(std::memory_order_relaxed); }

  // One that drains does not wait for its peers to shut down.
  void begin_shutdown(bool drains) noexcept {
    is_in_shutdown_ = true;
    is_draining_ = drains;
  }
  bool is_draining() const noexcept { return is_draining_; }
  Duration call_timeout() const noexcept { return call_timeout_; }
  bool is_in_shutdown() const noexcept { return is_in_shutdown_; }
  // Closes the links of clients, and any that come later.
  void dismiss_clients();

  // After `close`, the new link is closed too.
  std::shared_ptr<Link> add_link(std::string peer, int peer_rank, Link::Control control = {},
                                 std::uint64_t peer_incarnation = 0);

  std::vector<std::shared_ptr<Link>> open_links();

  // Where a call goes. Only retries use `find_again`.
  struct Callee {
    std::shared_ptr<Link> link;
    FindLink find_again;
    // The reference through which the call is made, and the one whose value it makes. Either may be null.
    const Value* subject = nullptr;
    const Value* result = nullptr;
    // The subject is an actor's handle.
    bool is_for_method = false;
    // For a stream, this gets the source of its items.
    detail::Ref<ItemReceiver>* items = nullptr;
  };

  // Encodes a call and starts it.
  detail::Ref<detail::Pending> call(Callee callee, detail::CallStyle style, std::string_view function,
                                    std::span<const Value> arguments, const CallOptions& options);
  // The same in two steps, so that many calls can share the first, which copies what could change.
  Encoded encode(std::span<const Value> arguments, const CallOptions& options) const;
  detail::Ref<detail::Pending> call(Callee callee, detail::CallStyle style, std::string_view function,
                                    const Encoded& arguments, const CallOptions& options);

  template <class Arguments>
  detail::Ref<ItemReceiver> stream(Callee callee, std::string_view function, const Arguments& arguments,
                                   CallOptions options) {
    detail::Ref<ItemReceiver> items;
    callee.items = &items;
    options.retry.reset();
    call(std::move(callee), detail::CallStyle::async, function, arguments, options);
    return items;
  }

  // Starts a call whose result stays on the callee, and returns the reference to that.
  template <class Arguments>
  Value remote(Callee callee, std::string_view function, const Arguments& arguments,
               const CallOptions& options) {
    Value result = references_->create(callee.link->peer_rank(), callee.link->peer_incarnation());
    callee.result = &result;
    follow(
        static_cast<Call&>(*call(std::move(callee), detail::CallStyle::async, function, arguments, options)),
        result);
    return result;
  }

  // For an encoded frame, on the thread whose streams its tensors are on. Throws DeviceError.
  void stage(Frame& frame, core::Staging staging) const {
    if (core::has_device_parts(frame)) stage_(frame, staging);
  }

  // If nothing is in flight, queued or running: a number that changes whenever something has been.
  std::optional<std::uint64_t> activity_if_idle();
  // Calls, made or taken, whose caller still waits.
  std::size_t awaited_calls();

  // Makes sure that the links are checked for expired calls by then. Called under the lock of the link that
  // has the call, which orders it against the check of that link, so the load can be relaxed.
  void expect_deadline(core::Time deadline) noexcept {
    if (deadline < next_expiry_.load(std::memory_order_relaxed)) advance_expiry(deadline);
  }

  // Posts an urgent task at that time, or at `close`.
  void run_at(core::Time time, std::unique_ptr<Task> task);
  // Makes heartbeats frequent enough for an agent with that timeout.
  void beat_for(Duration heartbeat_timeout) noexcept;

  const std::shared_ptr<Poller>& poller() const noexcept { return poller_; }
  Scheduler& scheduler() const noexcept { return *scheduler_; }
  References& references() const noexcept { return *references_; }
  Registry& registry() noexcept { return registry_; }
  Turns& turns() noexcept { return turns_; }
  Inquiries& inquiries() noexcept { return inquiries_; }
  const ReadStacks& read_stacks() const noexcept { return read_stacks_; }
  // The one that has started the engine, and so has joined the group.
  ThreadId main_thread() const noexcept { return main_thread_.get(); }
  const core::StackOnDevice& stack_on_device() const noexcept { return stack_on_device_; }
  const FetchRelayed& fetch_relayed() const noexcept { return fetch_relayed_; }
  Capturer& capturer() const noexcept { return capturer_; }
  core::BufferPool& pool() noexcept { return pool_; }
  const core::Logger& logger() const noexcept { return logger_; }
  // Null if the agent is not traced.
  const std::shared_ptr<core::Tracer>& tracer() const noexcept { return tracer_; }
  const Intake& intake() const noexcept { return intake_; }
  // The user's limits are for calls, and must not keep a group from forming.
  const Intake& control_intake() const noexcept { return control_intake_; }
  std::uint64_t credit_bytes() const noexcept { return credit_bytes_; }
  std::uint64_t backlog_bytes() const noexcept { return backlog_bytes_; }
  bool fits_credit_and_backlog(std::int64_t held, std::uint64_t more) const noexcept;
  Duration spin() const noexcept { return spin_; }
  bool checksums() const noexcept { return checksums_; }

 private:
  detail::Ref<Call> submit(detail::Ref<Call> call, Callee& callee, std::vector<Value>&& references,
                           detail::CallStyle style, const CallOptions& options) const;
  [[gnu::noinline]] void add_references(Call& call, const Callee& callee, std::vector<Value>&& references,
                                        detail::CallStyle style, std::uint64_t chain) const;
  [[gnu::noinline]] void capture(Call& call, std::span<const Value> arguments, bool may_retry) const;
  void follow(Call& call, Value result) const;
  [[gnu::noinline]] void advance_expiry(core::Time deadline) noexcept;
  void set_expiry_timer() noexcept;
  void expire();
  void beat();
  void maintain();

  const core::Logger logger_;
  const std::shared_ptr<core::Tracer> tracer_;
  const Duration call_timeout_;
  const Duration heartbeat_timeout_;
  const Duration spin_;
  const std::uint64_t backlog_bytes_;
  const std::uint64_t credit_bytes_;
  const bool checksums_;
  const Stage stage_;
  core::BufferPool pool_;
  mutable Capturer capturer_{pool_};
  const Intake intake_;
  const Intake control_intake_;
  Registry registry_;
  std::shared_ptr<References> references_;
  const std::shared_ptr<Poller> poller_;
  const std::shared_ptr<Scheduler> scheduler_;
  Turns turns_{*scheduler_};
  Inquiries inquiries_{*this};
  ReadStacks read_stacks_;
  Mark<ThreadId> main_thread_;
  core::StackOnDevice stack_on_device_;
  FetchRelayed fetch_relayed_;
  std::atomic<bool> is_in_shutdown_{false};
  std::atomic<bool> is_draining_{false};

  std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
  std::atomic<bool> closing_{false};
  bool takes_clients_ = true;
  // Deadlines mostly come in rising order, so one timer serves them all, and the timed tasks too.
  std::atomic<core::Time> next_expiry_{core::kNever};
  std::unique_ptr<core::Timer> expiry_timer_;
  std::multimap<core::Time, std::unique_ptr<Task>> timed_tasks_;
  std::unique_ptr<core::Timer> heartbeat_timer_;
  Duration heartbeat_period_ = kNoTimeout;
  core::Time last_beat_;
  std::unique_ptr<core::Timer> maintenance_timer_;
  std::function<void()> trim_;
  std::atomic<unsigned> maintenance_count_{0};
};

}  // namespace tensorcall::rpc
