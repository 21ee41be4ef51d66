// The calls that an Agent makes.

#include <fmt/core.h>

#include <tensorcall/detail/value_access.h>

#include "agents/relay/relay.h"
#include "core/trace/text.h"
#include "python/native/agent.h"
#include "python/native/errors.h"
#include "python/native/references.h"
#include "python/native/serve/served_call.h"

namespace tensorcall::python {
namespace {

bool is_one_positional(const detail::Values& values) noexcept {
  if (values.size() != 1) return false;
  const detail::Tag tag = detail::ValueAccess::tag(values[0]);
  return tag != detail::Tag::keywords && tag != detail::Tag::pickled_arguments;
}

std::string_view name_of_function(nb::handle function) {
  if (!nb::isinstance<nb::str>(function)) {
    throw UsageError(fmt::format("a function is called by the name that it is served as, and {} is not a str",
                                 shown(function)));
  }
  return to_name(function, "the function's name");
}

}  // namespace

using detail::CallStyle;
using CallRef = detail::Ref<detail::Pending>;

// `start` gets the callee, the function and the arguments, without the GIL. The values are dropped here, with
// it.
template <class Start>
void Agent::prepare(const Request& request, Start start) const {
  const std::string_view function = name_of_function(request.function);
  const int rank = rank_of(request.peer);
  const Encoded* encoded =
      request.args.size() == 1 && request.kwargs.empty() ? Encoded::in(request.args[0]) : nullptr;
  detail::Values values;
  try {
    const core::TraceScope encoding(group_->engine().tracer().get(), core::Category::encode, function);
    if (encoded == nullptr) to_values(request.args, request.kwargs, Use::send, classes_, values);
  } catch (...) {
    rethrow_in(fmt::format("cannot encode the call of '{}' on rank {} ({})", core::escaped_name(function),
                           rank, name_of(request.peer)));
  }
  const Peer peer = detail::Group::with_rank(to_peer(request.peer), rank);
  interruptibly([&] {
    auto callee = group_->callee(peer, request.options);
    encoded != nullptr ? start(callee, function, encoded->message) : start(callee, function, values);
  });
}

// `then` gets the call, without the GIL.
template <class Then>
void Agent::start(CallStyle style, const Request& request, Then then) const {
  const ServedCall::Nesting nesting;
  prepare(request, [&](auto& callee, std::string_view function, const auto& arguments) {
    if (style != CallStyle::one_way) nesting.free_credit();
    then(group_->engine().call(std::move(callee), style, function, arguments, request.options));
  });
}

nb::object Agent::call(const Request& request) const {
  TakenReply reply;
  start(CallStyle::blocking, request, [&](CallRef call) { reply.take(std::move(call)); });
  return reply.deliver(receiver_, request.into);
}

Pending Agent::call_async(const Request& request) const {
  CallRef started;
  start(CallStyle::async, request, [&](CallRef call) { started = std::move(call); });
  return {std::move(started), receiver_, wakeups_, nb::borrow(request.into)};
}

nb::list Agent::call_all(const Request& request) const {
  const std::string_view function = name_of_function(request.function);
  const rpc::Encoded& arguments = nb::cast<const Encoded&>(request.args[0]).message;
  std::vector<Peer> peers;
  for (const nb::handle peer : request.peer)
    peers.push_back(detail::Group::with_rank(to_peer(peer), rank_of(peer)));
  const ServedCall::Nesting nesting;
  agents::Relay::Calls calls;
  interruptibly([&] {
    agents::Relay::Callees callees;
    for (const Peer& peer : peers) callees.push_back(group_->callee(peer, request.options));
    nesting.free_credit();
    calls = group_->relay().call_all(std::move(callees), function, arguments, request.options);
  });
  nb::list started;
  for (CallRef& call : calls) started.append(Pending(std::move(call), receiver_, wakeups_, nb::none()));
  return started;
}

void Agent::send(const Request& request) const {
  start(CallStyle::one_way, request, [](const CallRef& /*call*/) {});
}

Items Agent::stream(const Request& request) const {
  const ServedCall::Nesting nesting;
  detail::Ref<rpc::ItemReceiver> source;
  prepare(request, [&](auto& callee, std::string_view function, const auto& arguments) {
    nesting.free_credit();
    source = group_->engine().stream(std::move(callee), function, arguments, request.options);
  });
  return {std::move(source), receiver_, wakeups_, nb::borrow(request.into)};
}

Reference Agent::remote(const Request& request) const {
  Value result;
  prepare(request, [&](auto& callee, std::string_view function, const auto& arguments) {
    result = group_->engine().remote(std::move(callee), function, arguments, request.options);
  });
  return std::move(result).as<Reference>();
}

Encoded Agent::encode(const CallOptions& options, const nb::tuple& args, const nb::dict& kwargs) const {
  const rpc::Engine& engine = group().engine();
  detail::Values values;
  try {
    to_values(args, kwargs, Use::encode, classes_, values);
    const Unlocked unlocked;
    return {engine.encode(values, options), is_one_positional(values)};
  } catch (...) {
    rethrow_in("cannot encode the arguments");
  }
}

}  // namespace tensorcall::python
