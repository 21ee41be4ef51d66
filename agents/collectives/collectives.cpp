#include "agents/collectives/collectives.h"

#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/detail/backoff.h>

#include "core/os/clock.h"
#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kAsk = "tensorcall:internal/collective";
constexpr std::string_view kProbe = "tensorcall:internal/collective/probe";
// How often a rank that waits for asks looks at the roster and at its own calls. One that may have fallen
// behind begins sooner.
constexpr Duration kCheckEvery = 20ms;
constexpr Duration kFirstCheckAfterFailure = 100us;
constexpr Duration kLongestPauseInProbing = 2s;
// After its deadline, a rank waits this long for the root to say who is missing.
constexpr Duration kProbeTimeout = 500ms;

SeriesTable::Signal make_signal() { return detail::make_ref<detail::PendingResult<void>>(); }

}  // namespace

// This rank's part in one collective, on the thread that makes it.
class Collectives::Exchange {
 public:
  // The calls have no deadline of their own, since only the exchange can name the ranks that were missing.
  Exchange(Collectives& owner, const Caller& caller, const Collective& collective)
      : owner_(owner),
        caller_(caller.with_options({.timeout = kNoTimeout, .mode = Mode::pickle})),
        collective_(collective),
        deadline_(core::after(collective.timeout)),
        members_(members_of(collective, owner.roster_)),
        ticket_(owner.table_.enter(collective, members_)) {}
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;
  ~Exchange() {
    for (const auto& [rank, ask] : asks_) ask.cancel();
    for (const auto& [rank, probe] : probes_) probe.cancel();
    owner_.table_.leave(ticket_);
  }

  std::vector<Value> run(const Value& own) try {
    require_present(collective_.ranks);
    await_number();
    const BroadcastRelay::Key key{ticket_.series, number_};
    if (!collective_.has_value()) inbox_.emplace(owner_.broadcasts_, key);
    const std::vector<int> sources = collective_.root ? std::vector{*collective_.root} : collective_.ranks;
    for (const int rank : sources) {
      if (rank != collective_.own_rank) asks_.emplace(rank, call(rank, kAsk));
    }
    if (collective_.has_value()) {
      await_asks();
      SeriesTable::Asks asks = owner_.table_.close(ticket_, std::nullopt);
      if (collective_.root) {
        owner_.broadcasts_.answer(key, std::move(asks), own, deadline_);
      } else {
        for (auto& [rank, ask] : asks) ask.responder.reply(own);
      }
    } else {
      // This throws if a rank has taken this one for the root.
      owner_.table_.awaited(ticket_, collective_, {});
    }
    std::vector<Value> values;
    values.reserve(sources.size());
    for (const int rank : sources) values.push_back(rank == collective_.own_rank ? own : await_value(rank));
    owner_.table_.close(ticket_, std::nullopt);
    return values;
  } catch (const std::exception& error) {
    const CollectiveFailure failure = CollectiveFailure::from(error);
    for (auto& [rank, ask] : owner_.table_.close(ticket_, failure)) ask.responder.fail(failure.as_refusal());
    throw;
  }

 private:
  // By rank.
  using Calls = std::map<int, Future<>>;

  static std::vector<SeriesTable::Participant> members_of(const Collective& collective,
                                                          const Roster& roster) {
    std::vector<SeriesTable::Participant> members;
    members.reserve(collective.ranks.size());
    for (const int rank : collective.ranks) members.push_back({rank, roster.find(rank)->incarnation});
    return members;
  }

  Future<> call(int rank, std::string_view function) const {
    return caller_.call_async(rank, function, ticket_.series, number_, collective_.what);
  }

  Duration time_left() const noexcept { return core::time_until(deadline_); }

  void await_number() {
    while (true) {
      const SeriesTable::Signal thawed = make_signal();
      if (const auto number = owner_.table_.sequence_number(ticket_, thawed)) return void(number_ = *number);
      require_present(collective_.ranks);
      throw_if_stopped();
      if (time_left() <= Duration::zero()) time_out("since a rank has stopped answering");
      thawed->wait(std::min(kCheckEvery, time_left()));
    }
  }

  void await_asks() {
    detail::Backoff checks(ticket_.follows_failure ? kFirstCheckAfterFailure : kCheckEvery, kCheckEvery);
    detail::Backoff probing(checks.pause(), kLongestPauseInProbing);
    for (core::Time next_probe = core::after(probing.next());;) {
      const SeriesTable::Signal changed = make_signal();
      const auto [missing, withdrawn] = owner_.table_.awaited(ticket_, collective_, changed);
      if (missing.empty() && withdrawn.empty()) return;
      require_present(missing);
      require_present(withdrawn);
      take_answers();
      throw_if_stopped();
      if (time_left() <= Duration::zero()) time_out_without(missing.empty() ? withdrawn : missing);
      probe(withdrawn);
      if (core::Clock::now() >= next_probe) {
        // An open ask is refused if its rank gives up. One that has answered may have lost its own ask.
        for (const int rank : missing) {
          if (!asks_.contains(rank)) probe({rank});
        }
        next_probe = core::after(probing.next());
      }
      changed->wait(std::min(checks.next(), time_left()));
    }
  }

  void probe(const std::vector<int>& ranks) {
    for (const int rank : ranks) {
      if (!probes_.contains(rank)) probes_.emplace(rank, call(rank, kProbe));
    }
  }

  // Throws if another rank has given up.
  void take_answers() {
    for (auto next = asks_.begin(); next != asks_.end();) {
      if (const auto ask = next++; ask->second.ready()) take_value(ask->first);
    }
    for (auto next = probes_.begin(); next != probes_.end();) {
      if (const auto probe = next++; probe->second.ready()) take_arrivals(probe->first);
    }
  }

  void take_value(int rank) {
    try {
      Value answer = asks_.extract(rank).mapped().get();
      values_[rank] = inbox_ ? inbox_->value_for(std::move(answer)) : std::move(answer);
    } catch (const RemoteError& error) {
      CollectiveFailure::from_refusal(error).raise();
    } catch (const PeerLostError& error) {
      throw PeerLostError(fmt::format("{} failed: {}", collective_.what, error.what()));
    }
  }

  // A probe that cannot be delivered proves nothing, since the network may only have reset a connection.
  std::vector<int> take_arrivals(int rank) {
    try {
      return probes_.extract(rank).mapped().get().as<std::vector<int>>();
    } catch (const RemoteError& error) {
      CollectiveFailure::from_refusal(error).raise();
    } catch (const PeerLostError&) {
      return {};
    }
  }

  Value await_value(int rank) {
    if (const auto ask = asks_.find(rank); ask != asks_.end()) {
      if (!ask->second.wait(time_left())) {
        throw_if_stopped();
        if (!collective_.has_value()) time_out_unless_root_answers();
        if (!ask->second.ready()) time_out_in_transfer(rank);
      }
      take_value(rank);
    }
    return std::move(values_.at(rank));
  }

  // Only the root knows who has come. If it says nothing, then it is missing itself.
  void time_out_unless_root_answers() {
    const int root = *collective_.root;
    probe({root});
    const bool has_answer = probes_.at(root).wait(kProbeTimeout);
    if (asks_.at(root).ready()) return;
    throw_if_stopped();
    std::vector<int> arrived = has_answer ? take_arrivals(root) : std::vector<int>();
    if (arrived.empty()) time_out_without({root});
    arrived.push_back(collective_.own_rank);
    std::ranges::sort(arrived);
    std::vector<int> missing;
    std::ranges::set_difference(collective_.ranks, arrived, std::back_inserter(missing));
    if (!missing.empty()) time_out_without(missing);
  }

  void require_present(const std::vector<int>& ranks) const {
    for (const int rank : ranks) {
      const auto member = std::ranges::lower_bound(members_, rank, {}, &SeriesTable::Participant::rank);
      if (rank == collective_.own_rank ||
          owner_.roster_.state_of(member->incarnation) == MemberState::present)
        continue;
      throw PeerLostError(fmt::format("{} failed: rank {} ({}) has left the group", collective_.what, rank,
                                      owner_.roster_.find(rank)->name));
    }
  }

  void throw_if_stopped() const {
    if (owner_.engine_.closing())
      throw PeerLostError(collective_.what + " failed: this agent has left its group");
    if (core::Interruption::requested())
      throw CancelledError(
          fmt::format("{} was interrupted on rank {}", collective_.what, collective_.own_rank));
  }

  [[noreturn]] void time_out(const std::string& cause) const {
    throw TimeoutError(fmt::format("{} timed out after {:g} s, {}", collective_.what,
                                   core::seconds(collective_.timeout), cause));
  }

  [[noreturn]] void time_out_without(const std::vector<int>& ranks) const {
    time_out(fmt::format("without rank{} {}", ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", ")));
  }

  [[noreturn]] void time_out_in_transfer(int rank) const {
    time_out(fmt::format("when every rank had come, but the answer of rank {} had not reached rank {}", rank,
                         collective_.own_rank));
  }

  Collectives& owner_;
  const Caller caller_;
  const Collective& collective_;
  const core::Time deadline_;
  const std::vector<SeriesTable::Participant> members_;
  const SeriesTable::Ticket ticket_;
  std::uint64_t number_ = 0;
  // The calls whose results have not been taken.
  Calls asks_;
  Calls probes_;
  std::map<int, Value> values_;
  std::optional<BroadcastRelay::Inbox> inbox_;
};

Collectives::Collectives(rpc::Engine& engine, const Roster& roster, Relay& relay)
    : engine_(engine),
      roster_(roster),
      table_(roster),
      retirer_(engine, roster, table_),
      broadcasts_(engine, relay) {
  const auto serve = [&](std::string_view function, auto on_request) {
    const auto handler = [this, on_request](Responder<> responder, std::uint64_t series, std::uint64_t number,
                                            std::string what) {
      (table_.*on_request)(series, number, {std::move(responder), ServedCall::current(), std::move(what)});
    };
    engine.registry().add(function, detail::make_handler(handler), {});
  };
  serve(kAsk, &SeriesTable::on_ask);
  serve(kProbe, &SeriesTable::on_probe);
}

std::vector<Value> Collectives::run(const Caller& caller, const Collective& collective, const Value& own) {
  if (collective.ranks.size() == 1) return {own};
  const rpc::HandlerMarks::Blocked blocked(rpc::HandlerMarks::Stage::in_collective);
  return Exchange(*this, caller, collective).run(own);
}

}  // namespace tensorcall::agents
