#include "cli/call/call.h"

#include <charconv>
#include <cstdio>
#include <filesystem>
#include <utility>

#include <fmt/core.h>

#include <tensorcall/client.h>

#include "cli/common/json.h"

namespace tensorcall::cli {
namespace {

Value argument_from(const std::string& text, std::size_t number) {
  const auto within_limits = [](int depth, Json::parse_event_t /*event*/, const Json& /*parsed*/) {
    if (std::cmp_greater(depth, Limits().max_depth)) throw UsageError("an argument is nested too deeply");
    return true;
  };
  try {
    return value_of(Json::parse(text, within_limits));
  } catch (const Json::exception& error) {
    throw UsageError(fmt::format("argument {} is not JSON, in which text needs quotes, as in '\"text\"': {}",
                                 number, error.what()));
  }
}

Client client_for(const CallPlan& plan) {
  std::string address = plan.target.address;
  Options options = Options::for_client();
  options.group = plan.target.group;
  options.job_id = plan.job_id;
  if (plan.target.address.empty()) {
    const Options job = plan.target.options();
    address = !job.rendezvous_file.empty() ? std::filesystem::absolute(job.rendezvous_file).string()
                                           : fmt::format("[{}]:{}", job.master_addr, job.master_port);
    options.token = job.token;
    options.tls = job.tls;
    options.observer_port = job.observer_port;
    if (plan.job_id.empty()) options.job_id = job.job_id;
  } else if (plan.target.process != 0) {
    options.token = plan.target.options().token;
  }
  options.join_timeout = std::chrono::seconds(3);
  options.receive_cuda_on = Device::cpu();
  return Client(address, std::move(options));
}

void print_line(const Value& value) {
  fmt::print("{}\n", line_of(json_of(value)));
  std::fflush(stdout);
}

}  // namespace

bool is_json(const std::string& word) { return Json::accept(word); }

void run_call(const CallPlan& plan) {
  detail::ArgumentList arguments;
  for (const std::string& text : plan.arguments)
    arguments.values.push_back(argument_from(text, arguments.values.size() + 1));
  std::int64_t rank = 0;
  const char* end = plan.peer.data() + plan.peer.size();
  const auto [stop, error] = std::from_chars(plan.peer.data(), end, rank);
  const Peer peer = error == std::errc() && stop == end ? Peer(rank) : Peer(plan.peer);

  const Client client = client_for(plan);
  CallOptions options;
  if (plan.timeout != 0)
    options.timeout = std::chrono::ceil<Duration>(std::chrono::duration<double>(plan.timeout));
  const Caller caller = client.with_options(options);
  if (!plan.is_stream) return print_line(caller.call(peer, plan.function, arguments));
  for (const Value& item : caller.stream(peer, plan.function, arguments)) print_line(item);
}

}  // namespace tensorcall::cli
