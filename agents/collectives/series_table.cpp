// Answering or dropping an ask takes a link's lock, so neither is done under the table's.

#include "agents/collectives/series_table.h"

#include <algorithm>
#include <cassert>

#include <fmt/core.h>

#include "serde/preamble.h"

namespace tensorcall::agents {

// The id goes by incarnations, so that all count from zero again once one has been restarted.
SeriesTable::Ticket SeriesTable::enter(const Collective& collective,
                                       const std::vector<Participant>& members) {
  std::string incarnations;
  for (const Participant& member : members) incarnations += fmt::format("{} ", member.incarnation);
  const std::uint64_t id = serde::function_id(incarnations);
  const std::lock_guard lock(mutex_);
  Series& series = series_[id];
  if (series.members.empty()) series.members = members;
  series.own_rank = collective.own_rank;
  series.last_use = ++uses_;
  series.instances[series.entered].collective = &collective;
  ++series.active;
  const std::uint64_t index = series.entered++;
  return {id, index, series.failures.contains(index - 1)};
}

std::optional<std::uint64_t> SeriesTable::sequence_number(const Ticket& ticket, Signal on_thaw) {
  const std::lock_guard lock(mutex_);
  Series& series = series_.at(ticket.series);
  assert(series.forgotten <= ticket.index && ticket.index < series.entered);
  if (series.frozen_by == 0) return ticket.index - series.forgotten;
  std::erase_if(series.on_thaw, [](const Signal& signal) { return signal->unique(); });
  series.on_thaw.push_back(std::move(on_thaw));
  return std::nullopt;
}

SeriesTable::Awaited SeriesTable::awaited(const Ticket& ticket, const Collective& collective,
                                          Signal on_change) {
  const std::lock_guard lock(mutex_);
  Instance& instance = series_.at(ticket.series).instances.at(ticket.index);
  instance.on_change = std::move(on_change);
  Awaited awaited;
  for (const int rank : collective.ranks) {
    const auto ask = instance.asks.find(rank);
    if (ask == instance.asks.end()) {
      if (rank != collective.own_rank) awaited.missing.push_back(rank);
    } else if (ask->second.what != collective.what) {
      CollectiveFailure::mismatch(collective.own_rank, collective.what, rank, ask->second.what).raise();
    } else if (ask->second.call.cancelled()) {
      awaited.withdrawn.push_back(rank);
    }
  }
  return awaited;
}

SeriesTable::Asks SeriesTable::close(const Ticket& ticket, std::optional<CollectiveFailure> failure) {
  const std::lock_guard lock(mutex_);
  Series& series = series_.at(ticket.series);
  if (failure) {
    series.failures.insert_or_assign(ticket.index, std::move(*failure));
    if (series.failures.size() > kFailuresKept) series.failures.erase(series.failures.begin());
  } else {
    series.complete = std::max(series.complete, ticket.index + 1);
  }
  const auto closed = series.instances.extract(ticket.index);
  return closed ? std::move(closed.mapped().asks) : Asks();
}

void SeriesTable::leave(const Ticket& ticket) noexcept {
  const std::lock_guard lock(mutex_);
  const auto found = series_.find(ticket.series);
  assert(found != series_.end() && found->second.active > 0);
  --found->second.active;
}

std::vector<SeriesTable::Open> SeriesTable::list_open() {
  std::vector<Open> all;
  const std::lock_guard lock(mutex_);
  for (const auto& [id, series] : series_) {
    for (const auto& [index, instance] : series.instances) {
      Open& open = all.emplace_back(Open{id, index - series.forgotten});
      if (instance.collective == nullptr) continue;
      const Collective& own = open.collective.emplace(*instance.collective);
      for (const int rank : own.ranks) {
        if (own.has_value() && rank != own.own_rank && !instance.asks.contains(rank))
          open.missing.push_back(rank);
      }
    }
  }
  return all;
}

void SeriesTable::on_ask(std::uint64_t series, std::uint64_t number, Ask ask) {
  std::unique_lock lock(mutex_);
  Series& known = series_[series];
  if (known.frozen_by != 0) return void(known.deferred.emplace_back(number, std::move(ask)));
  const std::uint64_t index = known.forgotten + number;
  const auto open = known.instances.find(index);
  const Collective* const own = open != known.instances.end() ? open->second.collective : nullptr;
  // A rank with a value learns of a mismatch from the ask itself, and then refuses everybody.
  const auto refusal = own != nullptr && own->has_value() ? std::nullopt : refusal_of(known, index, ask);
  if (refusal) {
    lock.unlock();
    return ask.responder.fail(refusal->as_refusal());
  }
  Instance& instance = known.instances[index];
  const int rank = ask.call.caller();
  const bool differs = own != nullptr && ask.what != own->what;
  // An ask that it replaces is from before a retry.
  const auto replaced = instance.asks.extract(rank);
  instance.asks.emplace(rank, std::move(ask));
  const bool is_news = differs || (own != nullptr && instance.asks.size() + 1 >= own->ranks.size());
  const Signal signal = is_news ? std::exchange(instance.on_change, {}) : Signal();
  lock.unlock();
  if (signal) signal->finish();
}

void SeriesTable::on_probe(std::uint64_t series, std::uint64_t number, Ask probe) {
  std::optional<CollectiveFailure> refusal;
  std::vector<int> arrived;
  std::unique_lock lock(mutex_);
  if (const auto found = series_.find(series); found != series_.end() && found->second.frozen_by == 0) {
    const Series& known = found->second;
    const std::uint64_t index = known.forgotten + number;
    refusal = refusal_of(known, index, probe);
    if (const auto open = known.instances.find(index); open != known.instances.end()) {
      for (const auto& [rank, ask] : open->second.asks) arrived.push_back(rank);
      if (open->second.collective != nullptr) arrived.push_back(known.own_rank);
    } else if (index < known.complete && !known.failures.contains(index)) {
      // This rank has answered all, and its own ask may still be on its way to the one that probes.
      refusal.reset();
      for (const Participant& member : known.members) arrived.push_back(member.rank);
    }
  }
  lock.unlock();
  refusal ? probe.responder.fail(refusal->as_refusal()) : probe.responder.reply(Value::from(arrived));
}

std::optional<CollectiveFailure> SeriesTable::refusal_of(const Series& series, std::uint64_t index,
                                                         const Ask& ask) {
  if (index >= series.entered) return std::nullopt;
  const int rank = ask.call.caller();
  if (const auto open = series.instances.find(index); open != series.instances.end()) {
    const std::string& what = open->second.collective->what;
    if (what == ask.what) return std::nullopt;
    return CollectiveFailure::mismatch(rank, ask.what, series.own_rank, what);
  }
  if (const auto failed = series.failures.find(index); failed != series.failures.end()) return failed->second;
  return CollectiveFailure{
      CollectiveFailure::Kind::timed_out,
      index < series.complete
          ? fmt::format("{} timed out: every rank had come, but the answer of rank {} did not reach rank {}",
                        ask.what, series.own_rank, rank)
          : fmt::format("{} timed out without rank {}, which came after rank {} had given up", ask.what, rank,
                        series.own_rank)};
}

bool SeriesTable::prepare(std::uint64_t series, std::uint64_t count, std::uint64_t token) {
  const std::lock_guard lock(mutex_);
  const auto found = series_.find(series);
  if (found == series_.end()) return false;
  Series& known = found->second;
  if (known.frozen_by == 0 && token > known.decided && known.is_idle() &&
      known.entered - known.forgotten == count) {
    known.frozen_by = token;
    known.frozen_count = count;
  }
  return known.frozen_by == token;
}

void SeriesTable::decide(std::uint64_t series, std::uint64_t token, bool forget) {
  std::unique_lock lock(mutex_);
  const auto found = series_.find(series);
  if (found == series_.end()) return;
  Series& known = found->second;
  known.decided = std::max(known.decided, token);
  if (known.frozen_by != token) return;
  known.frozen_by = 0;
  if (forget) known.forgotten += known.frozen_count;
  assert(known.forgotten <= known.entered);
  // If the members disagree on the count, the series waits for its next turn to be the oldest.
  known.last_use = ++uses_;
  auto deferred = std::exchange(known.deferred, {});
  const auto waiting = std::exchange(known.on_thaw, {});
  lock.unlock();
  for (auto& [number, ask] : deferred) on_ask(series, number, std::move(ask));
  for (const Signal& signal : waiting) signal->finish();
}

std::vector<SeriesTable::Retirable> SeriesTable::trim() {
  std::vector<Ask> dropped;
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<std::uint64_t, std::uint64_t>> by_last_use;
  for (auto next = series_.begin(); next != series_.end();) {
    auto& [id, series] = *next;
    take_abandoned(series, dropped);
    const bool is_unused = series.is_idle() && series.deferred.empty();
    const bool has_count = series.entered != series.forgotten;
    if (is_unused && has_count) by_last_use.emplace_back(series.last_use, id);
    next = is_unused && !has_count ? series_.erase(next) : std::next(next);
  }
  std::ranges::sort(by_last_use);
  by_last_use.resize(by_last_use.size() - std::min(by_last_use.size(), kKept));
  std::vector<Retirable> retirable;
  for (const auto& [last_use, id] : by_last_use) {
    const Series& series = series_.at(id);
    if (has_lost_a_member(series)) {
      series_.erase(id);
    } else if (series.members.front().rank == series.own_rank && series.frozen_by == 0) {
      retirable.push_back(
          {id, series.entered - series.forgotten, {series.members.begin() + 1, series.members.end()}});
    }
  }
  return retirable;
}

std::size_t SeriesTable::size() {
  const std::lock_guard lock(mutex_);
  return series_.size();
}

// Withdrawn asks stay for one more `trim`, since a rank that times out a moment later asks who has come.
void SeriesTable::take_abandoned(Series& series, std::vector<Ask>& dropped) {
  const auto is_withdrawn = [](const auto& each) { return each.second.call.cancelled(); };
  for (auto next = series.instances.begin(); next != series.instances.end();) {
    const auto each = next++;
    Instance& instance = each->second;
    const bool is_abandoned =
        instance.collective == nullptr && std::ranges::all_of(instance.asks, is_withdrawn);
    if (!std::exchange(instance.was_abandoned, is_abandoned) || !is_abandoned) continue;
    for (auto& [rank, ask] : instance.asks) dropped.push_back(std::move(ask));
    series.instances.erase(each);
  }
  for (auto& each : std::exchange(series.deferred, {}))
    is_withdrawn(each) ? dropped.push_back(std::move(each.second))
                       : series.deferred.push_back(std::move(each));
}

// A member that is only evicted may come back, and still has its count.
bool SeriesTable::has_lost_a_member(const Series& series) const {
  return std::ranges::any_of(series.members, [&](const Participant& member) {
    return roster_.state_of(member.incarnation).value_or(MemberState::left) == MemberState::left;
  });
}

}  // namespace tensorcall::agents
