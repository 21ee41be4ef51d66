#include "tests/simulation/needless_waits.h"

#include <algorithm>
#include <utility>
#include <vector>

namespace tensorcall::simulation {
namespace {

// A frame may wait for the tick to end a lease, which takes up to 1.25 ms.
constexpr Duration kLongestPause = 1300us;
// A request that has ended for its caller may still be on its way, or be waiting in a batch.
constexpr Duration kTimeToDropRequest = 100ms;

// Whether it could no longer hold up another call at that time.
bool was_over(const Call& call, Time time) {
  const bool has_finished = call.has_ended || (!has_result(call) && call.runs != 0 && !call.options.retry);
  if (!has_finished || call.running != 0) return false;
  const Time last = std::ranges::max(call.activity, {}, &Span::end).end;
  return last + (call.runs == 0 ? kTimeToDropRequest : Duration()) < time;
}

bool share_a_turn(const Call& one, const Call& other) {
  if (is_serial(one.function) && one.function == other.function && one.target == other.target) return true;
  return takes_objects_turn(one) && takes_objects_turn(other) && one.subject == other.subject;
}

// The limits that the calls which were under way together with one may have reached for it.
struct Shortage {
  bool of_credit;
  bool of_handlers;
};

// A caller that lacks credit asks for half of it.
Shortage shortage_for(const Scenario& scenario, const Call& call, const std::vector<const Call*>& open) {
  constexpr std::uint64_t kMostOverhead = 2048;
  std::uint64_t charge = 0;
  int handlers = 0;
  for (const Call* other : open) {
    if (other == &call || other->target != call.target) continue;
    handlers += std::max(other->runs, 1);
    if (other->caller == call.caller) charge += other->request_bytes + kMostOverhead;
  }
  return {charge + call.request_bytes + kMostOverhead > scenario.credit_bytes / 2,
          handlers >= scenario.max_running_handlers};
}

bool may_wait_for(const Call& call, Shortage shortage, const Call& other) {
  if (other.parent == &call || call.subject == &other || share_a_turn(call, other) ||
      borrows_turn_during(other, call))
    return true;
  return other.target == call.target &&
         (shortage.of_handlers || (shortage.of_credit && other.caller == call.caller));
}

// The call itself, and all that it may have waited for, directly or not.
std::vector<const Call*> dependencies(const Scenario& scenario, const std::deque<Call>& calls,
                                      const Call& call) {
  std::vector<const Call*> open;
  for (const Call& each : calls) {
    if (each.style != Style::keep && !was_over(each, call.start)) open.push_back(&each);
  }
  std::vector<const Call*> others = open;
  std::erase(others, &call);
  std::vector<const Call*> found = {&call};
  for (std::size_t i = 0; i < found.size(); ++i) {
    const Shortage shortage = shortage_for(scenario, *found[i], open);
    const auto added = std::partition(others.begin(), others.end(), [&](const Call* other) {
      return !may_wait_for(*found[i], shortage, *other);
    });
    found.insert(found.end(), added, others.end());
    others.erase(added, others.end());
  }
  return found;
}

// The program cannot see when a batch opens or an attempt fails, so these pauses have no place in time.
Duration pauses_asked_for(const Scenario& scenario, const std::vector<const Call*>& calls) {
  Duration sum{};
  bool has_batch_that_ran = false;
  for (const Call* call : calls) {
    if (call->is_batched && (call->runs == 0 || !std::exchange(has_batch_that_ran, true)))
      sum += scenario.batch.max_wait;
    // Two pauses, of which the second is twice as long.
    if (call->options.retry && scenario.has(Feature::small_backlog)) sum += 3 * call->options.retry->backoff;
  }
  return sum;
}

}  // namespace

std::optional<Span> find_needless_wait(const Scenario& scenario, const History& history,
                                       const std::deque<Call>& calls, const Call& call, Time end) {
  const Span window{call.start, end};
  if (end <= call.start || history.sleep_within(window) <= kLongestPause) return std::nullopt;
  const std::vector<const Call*> needed = dependencies(scenario, calls, call);
  Ranks ranks = 0;
  for (const Call* each : needed) ranks |= only(each->caller) | only(each->target);
  if (history.were_separated(ranks, ranks, call.start)) return std::nullopt;

  std::vector<Span> reasons = history.delays(ranks, window);
  for (const Call* each : needed) reasons.insert(reasons.end(), each->activity.begin(), each->activity.end());
  reasons.push_back({end, end});
  std::ranges::sort(reasons, {}, &Span::begin);
  const Duration timed = pauses_asked_for(scenario, needed);
  Time explained_until = call.start;
  for (const Span& reason : reasons) {
    const Span gap{explained_until, std::min(reason.begin, end)};
    if (gap.begin < gap.end && history.sleep_within(gap) > kLongestPause + timed) return gap;
    explained_until = std::max(explained_until, reason.end);
  }
  return std::nullopt;
}

}  // namespace tensorcall::simulation
