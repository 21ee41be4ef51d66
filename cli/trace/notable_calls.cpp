#include "cli/trace/notable_calls.h"

#include <algorithm>
#include <functional>

namespace tensorcall::cli {
namespace {

constexpr std::size_t kMostGroupsOfCalls = 1000;

}  // namespace

void NotableCalls::Groups::add(const TracedCall& call) {
  ++count;
  std::string kind = call.error;
  std::erase_if(kind, [](char each) { return each >= '0' && each <= '9'; });
  const std::tuple key(call.function, call.peer, call.is_served, kind);
  if (const auto known = listed.find(key); known != listed.end()) {
    const std::uint64_t so_far = known->second.count;
    if (call.start < known->second.start) known->second = call;
    known->second.count = so_far + 1;
  } else if (listed.size() < kMostGroupsOfCalls) {
    listed[key] = call;
  }
}

void NotableCalls::on_failure(const TracedCall& call) {
  failed.add(call);
  last_failures_[call.peer] = call;
}

void NotableCalls::on_end(TracedCall call) {
  if (slowest.size() == kSlowest && call.seconds <= slowest.back().seconds) return;
  if (const auto failure = last_failures_.find(call.peer);
      failure != last_failures_.end() && failure->second.start == call.start)
    call.error = failure->second.error;
  const auto place = std::ranges::upper_bound(slowest, call.seconds, std::greater(), &TracedCall::seconds);
  slowest.insert(place, std::move(call));
  if (slowest.size() > kSlowest) slowest.pop_back();
}

}  // namespace tensorcall::cli
