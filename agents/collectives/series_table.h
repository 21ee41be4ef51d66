// What a rank knows about collectives. A series is the collectives of one set of members. Each member counts
// those that it has entered, failed or not, and that sequence number matches a request for a value (an ask)
// with its collective. Thread-safe.
//
// A count can be forgotten only by all members at once, which SeriesRetirer arranges. Meanwhile the series is
// frozen: it neither gives out nor reads sequence numbers.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include <tensorcall/responder.h>

#include "agents/collectives/collective_failure.h"
#include "agents/peers/roster.h"
#include "rpc/waits/marks.h"

namespace tensorcall::agents {

struct Collective {
  bool has_value() const noexcept { return root.value_or(own_rank) == own_rank; }

  // Such as "barrier". All ranks must agree on it.
  std::string what;
  // Sorted and known to the roster, with this agent's among them.
  std::vector<int> ranks;
  int own_rank = 0;
  // The one rank with a value, or else all have one.
  std::optional<int> root;
  Duration timeout;
  rpc::ThreadId thread = rpc::this_thread_id();
  core::Time start = core::Clock::now();
};

class SeriesTable {
 public:
  // Beyond this many series, those that were used longest ago are forgotten.
  static constexpr std::size_t kKept = 128;
  // A rank that has missed more failed collectives than this hears only that it came too late for the oldest.
  static constexpr std::size_t kFailuresKept = 16;

  using Signal = detail::Ref<detail::Pending>;

  struct Participant {
    int rank;
    std::uint64_t incarnation;
  };
  // One collective that this rank has entered.
  struct Ticket {
    std::uint64_t series;
    std::uint64_t index;
    // The collective before it has failed, so the other ranks may be far ahead.
    bool follows_failure;
  };
  struct Ask {
    Responder<> responder;
    ServedCall call;
    std::string what;
  };
  // By rank.
  using Asks = std::map<int, Ask>;
  struct Awaited {
    std::vector<int> missing;
    // They have asked, and no longer wait for the answer.
    std::vector<int> withdrawn;
  };
  // An idle series, whose lowest rank is this one.
  struct Retirable {
    std::uint64_t series;
    std::uint64_t count;
    std::vector<Participant> others;
  };

  // A collective that this rank is in, or has been asked for.
  struct Open {
    std::uint64_t series;
    std::uint64_t number;
    // Unset until this rank enters.
    std::optional<Collective> collective;
    // The ranks that have not asked this one, if it has a value.
    std::vector<int> missing;
  };

  explicit SeriesTable(const Roster& roster) noexcept : roster_(roster) {}

  // These are for the thread that makes a collective. `leave` must follow `enter`.

  Ticket enter(const Collective& collective, const std::vector<Participant>& members);
  // Nothing while the series is frozen, and `on_thaw` is finished when that ends.
  std::optional<std::uint64_t> sequence_number(const Ticket& ticket, Signal on_thaw);
  // Throws UsageError if a rank has asked for another collective. `on_change` is finished when one does, or
  // when all have asked.
  Awaited awaited(const Ticket& ticket, const Collective& collective, Signal on_change);
  // Returns the asks, for the caller to answer or refuse. Later ones are refused here.
  Asks close(const Ticket& ticket, std::optional<CollectiveFailure> failure);
  void leave(const Ticket& ticket) noexcept;

  // These serve other ranks.

  void on_ask(std::uint64_t series, std::uint64_t number, Ask ask);
  // Answers with the ranks that are known to have come, unless the collective has failed here.
  void on_probe(std::uint64_t series, std::uint64_t number, Ask probe);

  // These are for retirement. The tokens of a series increase, and repeating a step does no harm.

  // Freezes the series if it is idle and has that count, and returns whether it is frozen.
  bool prepare(std::uint64_t series, std::uint64_t count, std::uint64_t token);
  void decide(std::uint64_t series, std::uint64_t token, bool forget);
  // About once a second. Drops the asks that nobody waits for, and the old series that have lost a member for
  // good.
  std::vector<Retirable> trim();

  std::size_t size();
  std::vector<Open> list_open();

 private:
  // A collective that this rank is in, or has been asked for.
  struct Instance {
    Asks asks;
    // Null until this rank enters.
    const Collective* collective = nullptr;
    Signal on_change;
    // No ask was alive at the last `trim`.
    bool was_abandoned = false;
  };

  struct Series {
    bool is_idle() const noexcept { return active == 0 && instances.empty(); }

    // Empty until this rank enters a collective.
    std::vector<Participant> members;
    int own_rank = -1;
    // A sequence number is an index less `forgotten`.
    std::uint64_t entered = 0;
    std::uint64_t forgotten = 0;
    // By index.
    std::map<std::uint64_t, Instance> instances;
    int active = 0;
    // Every rank has come to the collectives before this index.
    std::uint64_t complete = 0;
    // The latest, by index, for the ranks that come later.
    std::map<std::uint64_t, CollectiveFailure> failures;
    std::uint64_t last_use = 0;

    // Tokens, or 0.
    std::uint64_t frozen_by = 0;
    std::uint64_t decided = 0;
    std::uint64_t frozen_count = 0;
    // With their sequence numbers.
    std::vector<std::pair<std::uint64_t, Ask>> deferred;
    std::vector<Signal> on_thaw;
  };

  static std::optional<CollectiveFailure> refusal_of(const Series& series, std::uint64_t index,
                                                     const Ask& ask);
  static void take_abandoned(Series& series, std::vector<Ask>& dropped);
  bool has_lost_a_member(const Series& series) const;

  const Roster& roster_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Series> series_;
  std::uint64_t uses_ = 0;
};

}  // namespace tensorcall::agents
