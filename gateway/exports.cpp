#include "gateway/exports.h"

#include <fmt/core.h>

#include "agents/group.h"
#include "serde/preamble.h"

namespace tensorcall::gateway {
namespace {

constexpr Duration kLookAtClientEvery = std::chrono::milliseconds(50);

std::vector<Value> arguments_from(const std::vector<idl::Value>& arguments,
                                  const std::map<std::string, idl::Value>& keywords) {
  std::vector<Value> values;
  values.reserve(arguments.size() + 1);
  for (const idl::Value& argument : arguments) values.push_back(from_idl(argument));
  std::vector<Value> by_turns;
  for (const auto& [name, argument] : keywords) by_turns.insert(by_turns.end(), {name, from_idl(argument)});
  if (!by_turns.empty())
    values.push_back(detail::ValueAccess::tagged(detail::Tag::keywords, std::move(by_turns)));
  return values;
}

ErrorKind::type kind_of(const Error& error) {
  if (dynamic_cast<const WrongArgumentsError*>(&error) != nullptr) return ErrorKind::WRONG_ARGUMENTS;
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) return ErrorKind::TIMED_OUT;
  if (dynamic_cast<const SerializationError*>(&error) == nullptr &&
      dynamic_cast<const DeviceError*>(&error) == nullptr)
    return ErrorKind::UNAVAILABLE;
  return error.may_have_run() ? ErrorKind::BAD_RESULT : ErrorKind::BAD_REQUEST;
}

// A traceback shows the program's paths and lines, so it stays here.
idl::GatewayError for_client(const Error& error) {
  const auto* thrown = dynamic_cast<const RemoteError*>(&error);
  if (thrown == nullptr) return gateway_error(kind_of(error), error.what(), error.may_have_run());
  idl::GatewayError failure = gateway_error(ErrorKind::FUNCTION_FAILED, thrown->text(), true);
  failure.type_name = thrown->type_name();
  return failure;
}

}  // namespace

Exports::Exports(ProcessGroupAgent& agent, const GatewayOptions& options)
    : agent_(agent), most_bytes_(options.max_message_bytes) {
  for (const std::string& name : options.functions) functions_.try_emplace(name);
}

// A client cannot tell a function that is not exported from one that does not exist.
void Exports::call(const Request& request, idl::Value& result) {
  const std::string& name = request.name;
  const auto exported = functions_.find(name);
  if (exported == functions_.end() || !is_served(name)) {
    throw gateway_error(
        ErrorKind::UNKNOWN_FUNCTION,
        fmt::format("no function '{:.200}' is exported here: list_functions has those that are", name));
  }
  Tally& tally = exported->second;
  ++tally.calls;
  try {
    Future<> reply = start(name, arguments_from(request.positional, request.keywords), request.timeout);
    while (!reply.wait(kLookAtClientEvery)) {
      if (request.is_abandoned()) reply.cancel();
    }
    to_idl(reply.get(), most_bytes_, result);
  } catch (const Error& error) {
    ++tally.errors;
    throw for_client(error);
  } catch (const idl::GatewayError&) {
    ++tally.errors;
    throw;
  }
}

std::vector<std::string> Exports::served() const {
  std::vector<std::string> names;
  for (const auto& [name, tally] : functions_) {
    if (is_served(name)) names.push_back(name);
  }
  return names;
}

idl::Statistics Exports::statistics() const {
  idl::Statistics all;
  for (const auto& [name, tally] : functions_) {
    all.functions[name].errors = tally.errors;
    all.functions[name].calls = tally.calls;
  }
  try {
    for (const Member& member : agent_.members()) {
      const PeerStats stats = agent_.stats(member.rank);
      idl::MemberStatistics& own = all.members.emplace_back();
      own.rank = member.rank;
      own.name = member.name;
      own.transport = stats.transport;
      own.bytes_sent = static_cast<std::int64_t>(stats.sent.wire_bytes);
      own.bytes_received = static_cast<std::int64_t>(stats.received.wire_bytes);
    }
  } catch (const Error& error) {
    throw for_client(error);
  }
  return all;
}

bool Exports::is_served(const std::string& name) const {
  auto& engine = detail::Group::of(agent_).engine();
  const rpc::Function* function = engine.registry().find(serde::function_id(name));
  if (function != nullptr && function->direct != nullptr) return true;
  if (!functions_.at(name).was_missed.exchange(true))
    engine.logger().log(LogLevel::warning, "the gateway exports '{}', but nothing is served by that name",
                        name);
  return false;
}

Future<> Exports::start(const std::string& name, const std::vector<Value>& arguments, double timeout) const {
  constexpr double kYear = 365 * 86400.0;
  if (!(timeout >= 0)) throw gateway_error(ErrorKind::BAD_REQUEST, "a timeout must not be negative");
  CallOptions options;
  if (timeout != 0)
    options.timeout = std::chrono::ceil<Duration>(std::chrono::duration<double>(std::min(timeout, kYear)));
  const detail::Group& group = detail::Group::of(agent_);
  return {group.engine().call(group.callee(group.rank(), options), detail::CallStyle::async, name, arguments,
                              options),
          &detail::take_reply<Value>};
}

}  // namespace tensorcall::gateway
