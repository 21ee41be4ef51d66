#include "tests/simulation/history.h"

#include <algorithm>
#include <span>
#include <utility>

namespace tensorcall::simulation {
namespace {

void append(std::vector<Span>& spans, Span span) {
  if (spans.empty() || spans.back().end < span.begin) return spans.push_back(span);
  spans.back().end = std::max(spans.back().end, span.end);
}

std::span<const Span> overlapping(const std::vector<Span>& spans, Span window) {
  return {std::ranges::lower_bound(spans, window.begin, {}, &Span::end),
          std::ranges::upper_bound(spans, window.end, {}, &Span::begin)};
}

}  // namespace

void History::separate(Cause cause, Ranks one, Ranks other, Time until) {
  separations_.push_back({cause, one, other, {kernel::now(), until}});
}

void History::end_absence(int rank, Time time) {
  for (Separation& each : separations_) {
    if (each.one == only(rank) && each.span.end == kNever) each.span.end = time;
  }
}

bool History::were_separated(Ranks one, Ranks other, Time since) const {
  return std::ranges::any_of(separations_, [&](const Separation& each) {
    const bool matches = ((each.one & one) != 0 && (each.other & other) != 0) ||
                         ((each.one & other) != 0 && (each.other & one) != 0);
    return matches && each.span.end >= since;
  });
}

bool History::was_unreachable(int rank, Ranks others, Span span) const {
  return std::ranges::any_of(separations_, [&](const Separation& each) {
    if (!each.span.overlaps(span)) return false;
    if (each.other == kAllRanks) return each.one == only(rank);
    return ((each.one & only(rank)) != 0 && (each.other & others) != 0) ||
           ((each.other & only(rank)) != 0 && (each.one & others) != 0);
  });
}

bool History::has_had_faults() const {
  return std::ranges::count(separations_, Cause::fault, &Separation::cause) != 0;
}

void History::on_fault(Time until) {
  busy_until(until);
  delays_.push_back({kAllRanks, {kernel::now(), until}});
}

// A large group has more ranks, but makes no calls whose waits are checked.
void History::on_frame(int sender, Time until) {
  busy_until(until);
  if (sender < kMostRanks) append(frames_[sender], {kernel::now(), until});
}

void History::on_work(Time until) { busy_until(until); }

Span& History::on_joining(int rank) {
  for (int other = 0; other < kMostRanks; ++other)
    unheard_.at(rank)[other] = unheard_[other][rank] = {kernel::now(), kNever};
  return delays_.emplace_back(Delay{only(rank), {kernel::now(), kNever}}).span;
}

void History::on_hearing_of(int rank, int member) { unheard_.at(rank).at(member).end = kernel::now(); }

void History::block_handlers(int rank) {
  busy_until(kernel::now());
  blocked_[rank] = &delays_.emplace_back(Delay{only(rank), {kernel::now(), kNever}}).span;
}

void History::unblock_handlers(int rank) {
  busy_until(kernel::now());
  if (Span* const blocked = std::exchange(blocked_[rank], nullptr)) blocked->end = kernel::now();
}

void History::on_jump(Span jump, bool has_stalled_thread) {
  append(has_stalled_thread ? stalls_ : sleeps_, jump);
}

Duration History::idle_time() {
  busy_until(kernel::now());
  return idle_;
}

std::vector<Span> History::delays(Ranks ranks, Span window) const {
  std::vector<Span> found;
  for (const Delay& delay : delays_) {
    if ((delay.ranks & ranks) != 0 && delay.span.overlaps(window)) found.push_back(delay.span);
  }
  // A stalled thread of any rank may hold one of the library's global locks.
  std::ranges::copy(overlapping(stalls_, window), std::back_inserter(found));
  for (int rank = 0; rank < kMostRanks; ++rank) {
    if ((ranks & only(rank)) == 0) continue;
    std::ranges::copy(overlapping(frames_[rank], window), std::back_inserter(found));
    for (int member = 0; member < kMostRanks; ++member) {
      const Span unheard = unheard_[rank][member];
      if (member != rank && (ranks & only(member)) != 0 && unheard.overlaps(window)) found.push_back(unheard);
    }
  }
  return found;
}

Duration History::sleep_within(Span span) const {
  Duration sum{};
  for (const Span& sleep : overlapping(sleeps_, span))
    sum += std::min(sleep.end, span.end) - std::max(sleep.begin, span.begin);
  return sum;
}

void History::busy_until(Time time) {
  if (blocked_ == decltype(blocked_){}) idle_ += std::max(kernel::now() - busy_until_, Duration::zero());
  busy_until_ = std::max({busy_until_, kernel::now(), time});
}

}  // namespace tensorcall::simulation
