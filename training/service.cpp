#include "training/service.h"

#include <algorithm>

#include <tensorcall/detail/backoff.h>
#include <tensorcall/detail/internal_functions.h>
#include <tensorcall/detail/watch_functions.h>

#include "training/condition.h"

namespace tensorcall::training {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kPrefix = "tensorcall:";
constexpr std::string_view kDescribe = "describe";

}  // namespace

Service::Service(ProcessGroupAgent& agent, std::string_view kind, std::string_view name)
    : agent_(&agent),
      name_(name),
      path_(fmt::format("{}/{}/", kind, name)),
      prefix_(std::string(kPrefix) + path_),
      title_(fmt::format("the {} '{}'", kind, name)) {
  if (name.empty()) misuse("a {} needs a name", kind);
}

Service Service::internal() const { return with_prefix(detail::kInternalPrefix); }

Service Service::watching() const { return with_prefix(detail::kWatchPrefix); }

Service Service::with_prefix(std::string_view prefix) const {
  Service service = *this;
  service.prefix_ = std::string(prefix) + path_;
  return service;
}

Service Service::with_timeout(Duration timeout) const {
  Service service = *this;
  service.timeout_ = timeout;
  return service;
}

void Service::call_for_at_least(Duration timeout, int rank, std::string_view verb) const {
  const Caller caller = agent_->with_options({.timeout = std::max(timeout, agent_->options().call_timeout)});
  finish(caller.call_async<void>(rank, prefix_ + std::string(verb)));
}

void Service::serve_description(std::string description) const {
  internal().serve(kDescribe, [description = std::move(description)] { return description; });
}

std::string Service::await_description(int rank) const {
  const Clock::time_point deadline = deadline_after(timeout());
  for (detail::Backoff backoff(1ms, 100ms);;) {
    try {
      return internal().call<std::string>(rank, kDescribe);
    } catch (const UnknownFunctionError&) {
      if (Clock::now() >= deadline)
        throw TimeoutError(fmt::format("rank {} has not made {}: make it on every rank", rank, title_));
    }
    pause(backoff.next());
  }
}

void Service::await_member(int rank) const {
  const Clock::time_point deadline = deadline_after(timeout());
  for (detail::Backoff backoff(1ms, 100ms); !has_ever_joined(rank); pause(backoff.next())) {
    // This throws if the agent has not joined or has left, when there is nothing to wait for.
    agent_->call_async<void>(agent_->rank(), detail::kFlush);
    if (Clock::now() >= deadline) throw TimeoutError(fmt::format("rank {} has not joined the group", rank));
  }
}

bool Service::has_ever_joined(int rank) const try {
  return agent_->rank_of(rank) == rank;
} catch (const UsageError&) {
  return false;
}

std::vector<int> Service::those_that_left(std::vector<int> ranks) const {
  std::erase_if(ranks, [&](int rank) { return !has_ever_joined(rank); });
  // After that, so that one which joins meanwhile is not taken for one that has left.
  const std::vector<Member> present = agent_->members();
  std::erase_if(ranks,
                [&](int rank) { return std::ranges::binary_search(present, rank, {}, &Member::rank); });
  return ranks;
}

void Service::rethrow_as_own(const RemoteError& error) {
  const std::string& type = error.type_name();
  if (type == "tensorcall::UsageError") throw UsageError(error.text());
  if (type == "tensorcall::PeerLostError") throw PeerLostError(error.text(), true);
  if (type == "tensorcall::TimeoutError") throw TimeoutError(error.text(), true);
  if (type == "tensorcall::SerializationError") throw SerializationError(error.text());
  throw error;
}

}  // namespace tensorcall::training
