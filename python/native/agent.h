// What is behind a Python ProcessGroupAgent or Client. Any thread may call it, with the GIL.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string_view>
#include <thread>

#include "agents/group.h"
#include "core/os/fork.h"
#include "python/native/encoded.h"
#include "python/native/pending.h"
#include "python/native/stream.h"

namespace tensorcall::python {

class Agent {
 public:
  Agent(Options options, nb::object classes, nb::handle tensors, bool is_client);
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  ~Agent();

  // agent.cpp

  const Options& options() const noexcept { return group_->options(); }
  int rank() const noexcept { return group_->rank(); }
  int world_size() const noexcept;
  // For what is built on the public interface.
  ProcessGroupAgent& in_cpp() const noexcept { return *owner_; }
  const Receiver& receiver() const noexcept { return receiver_; }
  void serve(nb::handle function, nb::handle served, const ServeOptions& options);
  // `callback` gets whether the member has joined, and that member as `members` has it.
  void watch_members(nb::object callback);
  void join();
  void shutdown(Duration timeout, Duration orphan_timeout);
  // Leaves without waiting for peers or for handlers, and ends a `join` or `shutdown` on another thread.
  void flush_sends() const;
  void close();
  bool has_left() const noexcept { return group_->engine().closing(); }

  // `kind` is as for `tensor_kind`.
  nb::object allocate(const Shape& shape, DType dtype, Device device, nb::handle kind) const;

  bool holds(const Reference& reference) const;
  Reference keep(nb::handle object) const;
  nb::object local(const Reference& reference) const;

  int rank_of(nb::handle peer) const;
  std::string name_of(nb::handle peer) const;
  // Both are plain data.
  nb::object stats(nb::handle peer) const;
  nb::object all_stats() const;
  // Each as its rank, name and incarnation.
  nb::list members() const;

  // calling.cpp

  struct Request {
    const CallOptions& options;
    nb::handle peer;
    nb::handle function;
    const nb::tuple& args;
    const nb::dict& kwargs;
    // As for `to_python`.
    nb::handle into;
  };
  nb::object call(const Request& request) const;
  Pending call_async(const Request& request) const;
  // The request's peer is a list of them, and its one argument is encoded.
  nb::list call_all(const Request& request) const;
  void send(const Request& request) const;
  Items stream(const Request& request) const;
  Reference remote(const Request& request) const;
  Encoded encode(const CallOptions& options, const nb::tuple& args, const nb::dict& kwargs) const;

  // collectives.cpp

  void barrier(const CallOptions& options, const std::vector<int>& ranks) const;
  nb::object broadcast(const CallOptions& options, nb::handle object, int root, const std::vector<int>& ranks,
                       nb::handle into) const;
  nb::list all_gather(const CallOptions& options, nb::handle object, const std::vector<int>& ranks,
                      nb::handle into) const;

 private:
  // The name or the reference stays valid as long as the object.
  static Peer to_peer(nb::handle peer);

  // Throws UsageError in a forked child.
  detail::Group& group() const {
    lineage_.require_own_process();
    return *group_;
  }

  template <class Step>
  void take_turn(std::string_view name, Step step);
  template <class Start>
  void prepare(const Request& request, Start start) const;
  template <class Then>
  void start(detail::CallStyle style, const Request& request, Then then) const;

  const core::Lineage lineage_;
  const nb::object classes_;
  const Receiver receiver_;
  // For coroutines that await a result. Apart from the log's, whose handlers may be slow.
  const std::shared_ptr<GilTaskQueue> wakeups_ = std::make_shared<GilTaskQueue>();
  // It keeps its owner alive.
  std::shared_ptr<detail::Group> group_;
  ProcessGroupAgent* owner_ = nullptr;

  // Held, without the GIL, through `join`, `shutdown` and `close`.
  std::timed_mutex turn_;
  // A signal handler may call any of those in the middle of one.
  std::atomic<std::thread::id> turn_holder_;
  std::atomic<bool> closed_{false};
  bool is_leaving_ = false;
};

}  // namespace tensorcall::python
