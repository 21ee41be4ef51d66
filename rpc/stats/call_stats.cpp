#include "rpc/stats/call_stats.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "rpc/progress/timing.h"

namespace tensorcall::rpc {
namespace {

constexpr int kStepBits = 3;
constexpr int kLeastBits = 6;
constexpr std::size_t kMostAccounts = 1024;

std::size_t bucket_of(Duration time) noexcept {
  const auto nanoseconds = static_cast<std::uint64_t>(std::max<std::int64_t>(time.count(), 1 << kLeastBits));
  const int doubling = static_cast<int>(std::bit_width(nanoseconds)) - 1;
  return ((doubling - kLeastBits) << kStepBits) + (nanoseconds >> (doubling - kStepBits)) - (1 << kStepBits);
}

Duration middle_of(std::size_t bucket) noexcept {
  const std::uint64_t half_steps = 2 * ((1 << kStepBits) + bucket % (1 << kStepBits)) + 1;
  return Duration(half_steps << ((bucket >> kStepBits) + kLeastBits - kStepBits - 1));
}

void add_to(CallStats::Direction& total, const CallStats::Direction& part) noexcept {
  total.payload_bytes += part.payload_bytes;
  total.wire_bytes += part.wire_bytes;
  for (std::size_t i = 0; i != part.messages_by_mode.size(); ++i)
    total.messages_by_mode[i] += part.messages_by_mode[i];
}

}  // namespace

std::uint64_t& Histogram::count_of(std::size_t bucket) {
  if (bucket - first_ >= counts_.size()) widen(bucket);
  return counts_[bucket - first_];
}

void Histogram::widen(std::size_t bucket) {
  if (counts_.empty()) first_ = bucket;
  if (bucket < first_) counts_.insert(counts_.begin(), std::exchange(first_, bucket) - bucket, 0);
  if (bucket - first_ >= counts_.size()) counts_.resize(bucket - first_ + 1);
}

void Histogram::add(Duration time, std::uint64_t weight) {
  count_of(bucket_of(time)) += weight;
  longest_ = std::max(longest_, time);
  total_nanoseconds_ += static_cast<double>(time.count()) * static_cast<double>(weight);
}

void Histogram::add(const Histogram& other) {
  for (std::size_t i = 0; i != other.counts_.size(); ++i) count_of(other.first_ + i) += other.counts_[i];
  longest_ = std::max(longest_, other.longest_);
  total_nanoseconds_ += other.total_nanoseconds_;
}

std::uint64_t Histogram::count_below(Duration limit) const noexcept {
  const std::size_t end = std::clamp(bucket_of(limit), first_, first_ + counts_.size());
  return std::reduce(counts_.begin(), counts_.begin() + static_cast<std::ptrdiff_t>(end - first_));
}

CallStats::Latency Histogram::summary() const noexcept {
  const std::uint64_t total = std::reduce(counts_.begin(), counts_.end());
  const auto at = [&](std::uint64_t percent) {
    std::uint64_t below = 0;
    for (std::size_t i = 0; i != counts_.size(); ++i) {
      if (100 * (below += counts_[i]) >= percent * total) return std::min(middle_of(first_ + i), longest_);
    }
    return Duration::zero();
  };
  return {at(50), at(90), at(99), longest_};
}

[[gnu::hot]] void Counters::add_time(Duration time, std::uint32_t weight) {
  times_.add(time, weight);
  quick_in_a_row_ = time < kWakeUp ? std::min(quick_in_a_row_ + 1, kQuickBeforeSampling) : 0;
}

void Counters::add_open_call(Duration age) noexcept {
  ++counts_.in_flight;
  counts_.oldest = std::max(counts_.oldest, age);
}

void Counters::add(const Counters& other) {
  counts_.calls += other.counts_.calls;
  counts_.errors += other.counts_.errors;
  counts_.in_flight += other.counts_.in_flight;
  counts_.oldest = std::max(counts_.oldest, other.counts_.oldest);
  add_to(counts_.sent, other.counts_.sent);
  add_to(counts_.received, other.counts_.received);
  times_.add(other.times_);
}

CallStats Counters::stats() const noexcept {
  CallStats stats = counts_;
  stats.latency = times_.summary();
  return stats;
}

void StatsByFunction::add_open_call(const Timing& timing, Counters FunctionCounters::*direction,
                                    core::Time now) {
  const std::string& name = timing.account->function;
  (of(serde::function_id(name), name).*direction).add_open_call(now - timing.start);
}

void StatsByFunction::add(const StatsByFunction& other) {
  for (const auto& [id, account] : other.accounts_) {
    FunctionCounters& own = of(id, account.function);
    own.made.add(account.made);
    own.served.add(account.served);
  }
}

std::map<std::string, FunctionStats> StatsByFunction::by_function() const {
  std::map<std::string, FunctionStats> all;
  for (const auto& [id, account] : accounts_)
    all[account.function] = {account.made.stats(), account.served.stats()};
  return all;
}

FunctionStats StatsByFunction::in_all() const {
  FunctionCounters sum;
  for (const auto& [id, account] : accounts_) {
    sum.made.add(account.made);
    sum.served.add(account.served);
  }
  return {sum.made.stats(), sum.served.stats()};
}

FunctionCounters& StatsByFunction::find(std::uint64_t id, std::string_view name) {
  constexpr std::string_view kOthers = "(others)";
  const bool has_room = accounts_.size() < kMostAccounts || accounts_.contains(id);
  const auto [place, is_new] = accounts_.try_emplace(has_room ? id : serde::function_id(kOthers));
  if (is_new) place->second.function = has_room ? name : kOthers;
  last_id_ = id;
  return *(last_ = &place->second);
}

}  // namespace tensorcall::rpc
