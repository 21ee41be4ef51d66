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

// A rank, a name, a reference or an actor, as an argument. It owns none of them.
class Peer {
 public:
  template <std::integral Rank>
  Peer(Rank rank) noexcept : rank_(static_cast<std::int64_t>(rank)) {}
  template <std::convertible_to<std::string_view> Name>
  Peer(const Name& name) noexcept : name_(name), named_(true) {}
  // Its owner, where the function gets the value as its first argument, once that exists.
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

// Makes calls with one set of options. It must not outlive its agent.
//
// These throw UsageError for an unknown peer or an agent that is not joined, SerializationError for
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

  // Starts a call and never blocks. The callee gets what the arguments hold now. Only a view is borrowed:
  // leave its memory unchanged until the call completes.
  template <class Result = Value, class... Args>
  Future<Result> call_async(Peer peer, std::string_view function, Args&&... args) const {
    return {start(detail::CallStyle::async, peer, function, pack(std::forward<Args>(args)...)),
            &detail::take_reply<Result>};
  }

  // Calls a function and wants no result. The arguments' memory is written or copied by the time this
  // returns, and it may wait for the peer to make room. A failure is logged and counted, not thrown.
  template <class... Args>
  void send(Peer peer, std::string_view function, Args&&... args) const {
    start(detail::CallStyle::one_way, peer, function, pack(std::forward<Args>(args)...));
  }

  // Starts a call of a generator, and never blocks. A timeout in the options is for the whole stream. Without
  // one, `call_timeout` is for each wait for an item.
  template <class Item = Value, class... Args>
  Stream<Item> stream(Peer peer, std::string_view function, Args&&... args) const {
    return Stream<Item>(start_stream(peer, function, pack(std::forward<Args>(args)...)));
  }

  // `call_async` for each of a range of peers, with the arguments encoded once.
  template <class Result = Value, class Peers = std::initializer_list<Peer>, class... Args>
  std::vector<Future<Result>> call_all(const Peers& peers, std::string_view function, Args&&... args) const {
    std::vector<Future<Result>> futures;
    for (auto& call :
         start_all({std::begin(peers), std::end(peers)}, function, pack(std::forward<Args>(args)...)))
      futures.emplace_back(std::move(call), &detail::take_reply<Result>);
    return futures;
  }

  // Makes an object of a class that the peer serves by that name. It never blocks, as `remote` does not.
  template <class T = void, class... Args>
  Actor<T> create(Peer peer, std::string_view class_name, Args&&... args) const {
    return Actor<T>(remote(peer, class_name, std::forward<Args>(args)...));
  }

  // The calls of an actor's methods, with their arguments and results typed.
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

  // Starts a call whose result stays on the peer, and never blocks. If the call fails, so does every use of
  // the reference. Views among the arguments are written or copied by the time this returns.
  template <class... Args>
  Reference remote(Peer peer, std::string_view function, Args&&... args) const {
    return start_remote(peer, function, pack(std::forward<Args>(args)...));
  }

  // A copy of the value, once it exists. Throws PeerLostError if the owner has died.
  template <class Result = Value>
  Result fetch(const Reference& reference) const {
    return call<Result>(reference, detail::kFetch);
  }
  template <class Result = Value>
  Future<Result> fetch_async(const Reference& reference) const {
    return call_async<Result>(reference, detail::kFetch);
  }

  // Collectives. Each of `ranks`, which by default are all of a fixed group, must make the same ones in the
  // same order. None returns before all have come. They throw PeerLostError if one has left, TimeoutError
  // after a call's timeout, and UsageError if the ranks make different ones.
  void barrier(const std::vector<int>& ranks = {}) const;
  // Returns the root's value, and ignores the others'.
  template <class T>
  T broadcast(const T& value, Peer root, const std::vector<int>& ranks = {}) const {
    return broadcast_value(detail::to_value(value), root, ranks).template as<T>();
  }
  // Returns each one's value, in rank order. They may differ in size.
  template <class T>
  std::vector<T> all_gather(const T& value, const std::vector<int>& ranks = {}) const {
    return Value::list(gather_values(detail::to_value(value), ranks)).template as<std::vector<T>>();
  }

  // A caller like this one, with those options replaced that `options` sets.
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

  // Waits until every rank has joined or, in an elastic group, until rank 0 has taken this one in. Throws
  // TimeoutError or JoinError.
  void join();

  // Serves until every live rank has called it and no call is in flight anywhere, then leaves. In an elastic
  // group it takes no new calls, and waits only for those that it has made or taken. If that takes longer
  // than `timeout`, it leaves and throws TimeoutError.
  void shutdown(Duration timeout = kNoTimeout);

  // An uninitialised tensor that `give` and `share` can hand to a peer on this machine without a copy.
  Tensor allocate(const Shape& shape, DType dtype);
  // The same on any device. Throws DeviceError if that is missing or full.
  Tensor allocate(const Shape& shape, DType dtype, Device device);

  // A reference to a value that this agent owns. Views in it are copied.
  template <class T>
  Reference keep(T&& value) {
    return keep_value(detail::to_value(std::forward<T>(value)));
  }
  // On its owner, the value itself. Waits for it for up to `call_timeout`.
  template <class Result = Value>
  Result local(const Reference& reference) const {
    return local_value(reference).template as<Result>();
  }

  // In an elastic group, -1 until `join` has given it one.
  int rank() const noexcept;
  // In an elastic group, how many members are present.
  int world_size() const noexcept;
  const std::string& name() const noexcept;
  // Those that it was made with.
  const Options& options() const noexcept;

  // These need `join` to have returned, and still work after `shutdown`.
  int rank_of(Peer peer) const;
  std::string name_of(Peer peer) const;
  PeerStats stats(Peer peer) const;
  AgentStats stats() const;
  // Those that are present, by rank.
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
