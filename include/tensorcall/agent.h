// A member of a process group: serves functions, and calls those of its peers.
// Every method may be called from any thread. All but `join` and `shutdown` may be called from handlers.
// In a forked child, all but `rank`, `world_size`, `name` and the destructor throw UsageError.
#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tensorcall/actor.h>
#include <tensorcall/convert.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/detail/handler.h>
#include <tensorcall/detail/lineage.h>
#include <tensorcall/future.h>
#include <tensorcall/member.h>
#include <tensorcall/options.h>
#include <tensorcall/reference.h>
#include <tensorcall/stats.h>
#include <tensorcall/stream.h>
#include <tensorcall/tensor.h>

namespace tensorcall {
namespace detail {

class Group;

enum class CallStyle : std::uint8_t { blocking, async, one_way };

// Stands for all of a call's arguments, where their number is not known to the compiler.
struct ArgumentList {
  std::vector<Value> values;
};

}  // namespace detail

// The target of a call: a rank, a name, a reference or an actor. It converts from each of them and does not
// copy it, so use it only as a parameter.
class Peer {
 public:
  template <std::integral Rank>
  Peer(Rank rank) noexcept : rank_(static_cast<std::int64_t>(rank)) {}
  template <std::convertible_to<std::string_view> Name>
  Peer(const Name& name) noexcept : name_(name), named_(true) {}
  // The call runs on the reference's owner once the value exists, with the value as its first argument.
  Peer(const Reference& reference) : rank_(reference.owner()), subject_(&reference.value_) {}
  template <class T>
  Peer(const Actor<T>& actor) : Peer(actor.reference()) {
    is_actor_ = true;
  }

 private:
  friend class detail::Group;

  std::int64_t rank_ = 0;
  std::string_view name_;
  bool named_ = false;
  const Value* subject_ = nullptr;
  bool is_actor_ = false;
};

// The methods that make calls, which agents and clients share. `with_options` returns a Caller too, which
// must not outlive its agent.
//
// The methods throw UsageError for an unknown peer or an agent that has not joined, SerializationError for
// arguments that cannot be encoded, and DeviceError if a GPU here cannot copy them. Every other error belongs
// to the call's result.
class TENSORCALL_API Caller {
 public:
  // Calls a function and waits for its result.
  template <class Result = Value, class... Args>
  Result call(Peer peer, std::string_view function, Args&&... args) const {
    const auto reply = start(detail::CallStyle::blocking, peer, function, pack(std::forward<Args>(args)...));
    return detail::take_reply<Result>(*reply);
  }

  // Starts a call and returns its future, without blocking. The callee gets the values that the arguments
  // have now, except for views. Those are not copied, so leave their memory unchanged until the call ends.
  template <class Result = Value, class... Args>
  Future<Result> call_async(Peer peer, std::string_view function, Args&&... args) const {
    return {start(detail::CallStyle::async, peer, function, pack(std::forward<Args>(args)...)),
            &detail::take_reply<Result>};
  }

  // Calls a function one-way, without a result. The arguments' memory is written or copied by the time this
  // returns, which may wait for the peer to make room. A failure is logged and counted, and not thrown.
  template <class... Args>
  void send(Peer peer, std::string_view function, Args&&... args) const {
    start(detail::CallStyle::one_way, peer, function, pack(std::forward<Args>(args)...));
  }

  // Calls a served generator and returns the stream of its items, without blocking. A timeout in the options
  // applies to the whole stream. Without one, `call_timeout` applies to each wait for an item.
  template <class Item = Value, class... Args>
  Stream<Item> stream(Peer peer, std::string_view function, Args&&... args) const {
    return Stream<Item>(start_stream(peer, function, pack(std::forward<Args>(args)...)));
  }

  // Starts the same call on each of a range of peers, and returns their futures. The arguments are encoded
  // once.
  template <class Result = Value, class Peers = std::initializer_list<Peer>, class... Args>
  std::vector<Future<Result>> call_all(const Peers& peers, std::string_view function, Args&&... args) const {
    std::vector<Future<Result>> futures;
    for (auto& call :
         start_all({std::begin(peers), std::end(peers)}, function, pack(std::forward<Args>(args)...)))
      futures.emplace_back(std::move(call), &detail::take_reply<Result>);
    return futures;
  }

  // Makes an object of a class that the peer serves by that name, and returns its handle without blocking.
  template <class T = void, class... Args>
  Actor<T> create(Peer peer, std::string_view class_name, Args&&... args) const {
    return Actor<T>(remote(peer, class_name, std::forward<Args>(args)...));
  }

  // These call an actor's method. The compiler checks the arguments, and infers the result's type.
  template <auto kPointer, detail::Has<kPointer> T, class... Args>
  auto call(const Actor<T>& actor, Method<kPointer> method, Args&&... args) const {
    return detail::take_reply<typename Method<kPointer>::Result>(*start(
        detail::CallStyle::blocking, actor, method.name, pack_for(method, std::forward<Args>(args)...)));
  }
  template <auto kPointer, detail::Has<kPointer> T, class... Args>
  auto call_async(const Actor<T>& actor, Method<kPointer> method, Args&&... args) const {
    using Result = typename Method<kPointer>::Result;
    return Future<Result>(
        start(detail::CallStyle::async, actor, method.name, pack_for(method, std::forward<Args>(args)...)),
        &detail::take_reply<Result>);
  }
  template <auto kPointer, detail::Has<kPointer> T, class... Args>
  void send(const Actor<T>& actor, Method<kPointer> method, Args&&... args) const {
    start(detail::CallStyle::one_way, actor, method.name, pack_for(method, std::forward<Args>(args)...));
  }
  template <auto kPointer, detail::Has<kPointer> T, class... Args>
  auto stream(const Actor<T>& actor, Method<kPointer> method, Args&&... args) const {
    return Stream<typename Method<kPointer>::Result>(
        start_stream(actor, method.name, pack_for(method, std::forward<Args>(args)...)));
  }

  // Starts a call whose result stays on the peer, and returns a reference to that result without blocking. If
  // the call fails, so does every use of the reference. Views among the arguments are written or copied by
  // the time this returns.
  template <class... Args>
  Reference remote(Peer peer, std::string_view function, Args&&... args) const {
    return start_remote(peer, function, pack(std::forward<Args>(args)...));
  }

  // Both get a copy of the value, once it exists. They fail with PeerLostError if the owner has died.
  template <class Result = Value>
  Result fetch(const Reference& reference) const {
    return call<Result>(reference, detail::kFetch);
  }
  template <class Result = Value>
  Future<Result> fetch_async(const Reference& reference) const {
    return call_async<Result>(reference, detail::kFetch);
  }

  // Waits until all of `ranks` have called it. By default those are all the ranks of a fixed group.
  //
  // The ranks must call the same collectives in the same order, and none returns before all have come. A
  // collective throws PeerLostError if one of them has left, TimeoutError after the timeout of a call, and
  // UsageError if they call different ones.
  void barrier(const std::vector<int>& ranks = {}) const;
  // A collective that returns the root's value on every rank. The other ranks' values are ignored.
  template <class T>
  T broadcast(const T& value, Peer root, const std::vector<int>& ranks = {}) const {
    return broadcast_value(detail::to_value(value), root, ranks).template as<T>();
  }
  // A collective that returns every rank's value, in rank order. The values may differ in size.
  template <class T>
  std::vector<T> all_gather(const T& value, const std::vector<int>& ranks = {}) const {
    return Value::list(gather_values(detail::to_value(value), ranks)).template as<std::vector<T>>();
  }

  // Returns a caller that has the options which `options` sets, and otherwise those of this one.
  Caller with_options(const CallOptions& options) const;

 private:
  friend class Client;
  friend class ProcessGroupAgent;
  friend class detail::Group;

  explicit Caller(detail::Group* group) noexcept : group_(group) {}

  template <class... Args>
  static std::array<Value, sizeof...(Args)> pack(Args&&... args) {
    return {detail::to_value(std::forward<Args>(args))...};
  }

  static std::span<const Value> pack(detail::ArgumentList& list) noexcept { return list.values; }
  template <auto kPointer, class... Args>
  static auto pack_for(Method<kPointer> /*method*/, Args&&... args) {
    return Method<kPointer>::Signature::pack(std::forward<Args>(args)...);
  }

  // Throws UsageError in a forked child.
  detail::Group& group() const;
  detail::Ref<detail::Pending> start(detail::CallStyle style, Peer peer, std::string_view function,
                                     std::span<const Value> arguments) const;
  detail::Ref<detail::ItemSource> start_stream(Peer peer, std::string_view function,
                                               std::span<const Value> arguments) const;
  std::vector<detail::Ref<detail::Pending>> start_all(const std::vector<Peer>& peers,
                                                      std::string_view function,
                                                      std::span<const Value> arguments) const;
  Reference start_remote(Peer peer, std::string_view function, std::span<const Value> arguments) const;
  Value broadcast_value(const Value& value, Peer root, const std::vector<int>& ranks) const;
  std::vector<Value> gather_values(const Value& value, const std::vector<int>& ranks) const;

  detail::Group* group_;
  detail::Lineage lineage_;
  CallOptions options_;
};

// Serves functions, and makes calls with the methods of Caller.
class TENSORCALL_API ProcessGroupAgent : public Caller {
 public:
  // Checks the options and throws UsageError for a bad one. Nothing listens before `join`.
  explicit ProcessGroupAgent(Options options = Options::from_env());
  ProcessGroupAgent(const ProcessGroupAgent&) = delete;
  ProcessGroupAgent& operator=(const ProcessGroupAgent&) = delete;
  // Leaves without waiting for the group. Calls in flight fail, and running handlers are waited for.
  ~ProcessGroupAgent();

  // Lets peers call `function` as `name`, before or after `join`. Calls run concurrently on the agent's
  // threads, and may block and make calls of their own. To answer later, return a Future or take a
  // Responder as the first parameter. To stream, return a Generator.
  template <class F>
  void serve(std::string_view name, F function, const ServeOptions& options = {}) {
    add_handler(name, detail::make_handler(std::move(function)), options);
  }

  // Lets peers `create` objects of a class, and call these of their methods. `Class` has the constructor's
  // parameters, if any: `serve_class<Engine(std::string)>("Engine", {}, kLoad, kGenerate)`.
  template <class Class, auto... kPointers>
  void serve_class(std::string_view name, const ClassOptions& options, Method<kPointers>... methods) {
    using Constructor = detail::Constructor<Class>;
    (add_handler(methods.name, detail::make_method_handler<typename Constructor::Class, kPointers>(options),
                 {}),
     ...);
    serve(name, &Constructor::invoke);
  }

  // Calls back once for each member that is present, this one included, and then for each change. Callbacks
  // run on the agent's threads, one at a time and in order, and may make calls. Before or after `join`.
  void watch_members(std::function<void(const MemberChange&)> callback);

  // Joins the group. It waits until every rank has joined or, in an elastic group, until rank 0 has admitted
  // this member. Throws TimeoutError or JoinError.
  void join();

  // Leaves the group gracefully. The agent goes on serving until every live rank has called this and no call
  // is in flight anywhere. In an elastic group it accepts no new calls, and waits only for those that it has
  // made or accepted. If that takes longer than `timeout`, it leaves and throws TimeoutError.
  void shutdown(Duration timeout = kNoTimeout);

  // An uninitialised tensor that `give` and `share` can hand to a peer on this machine without a copy.
  Tensor allocate(const Shape& shape, DType dtype);
  // The same on any device. Throws DeviceError if that is missing or full.
  Tensor allocate(const Shape& shape, DType dtype, Device device);

  // Keeps a value on this agent, and returns a reference that can be sent to peers. Views in it are copied.
  template <class T>
  Reference keep(T&& value) {
    return keep_value(detail::to_value(std::forward<T>(value)));
  }
  // Returns the value behind a reference that this agent owns. If the value does not exist yet, it waits for
  // up to `call_timeout`.
  template <class Result = Value>
  Result local(const Reference& reference) const {
    return local_value(reference).template as<Result>();
  }

  // This agent's rank. In an elastic group it is -1 until `join` returns.
  int rank() const noexcept;
  // The size of the group. In an elastic group, it counts the members that are present.
  int world_size() const noexcept;
  // This agent's name, which is unique in the group.
  const std::string& name() const noexcept;
  // The options that it was made with.
  const Options& options() const noexcept;

  // These look up a peer, or take a snapshot of the statistics. They work from `join` on, and still after
  // `shutdown`.
  int rank_of(Peer peer) const;
  std::string name_of(Peer peer) const;
  PeerStats stats(Peer peer) const;
  AgentStats stats() const;
  // The members that are present, in rank order.
  std::vector<Member> members() const;

 private:
  friend class detail::Group;

  explicit ProcessGroupAgent(std::unique_ptr<detail::Group> group);

  void add_handler(std::string_view name, std::unique_ptr<detail::Handler> handler,
                   const ServeOptions& options);
  Reference keep_value(const Value& value);
  Value local_value(const Reference& reference) const;

  std::unique_ptr<detail::Group> owned_;
};

}  // namespace tensorcall
