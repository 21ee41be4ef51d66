// The values that one agent owns, and who holds each. Not thread-safe, and it runs nothing: what follows from
// a change is left in `effects`.
//
// Word of a reference may reach its owner from anyone, in any order, and even after the value is freed. So a
// creator announces its numbers in rising order, and holds those that it has not announced yet. An id that
// the owner does not know is then new if it is above that mark, and otherwise freed.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "rpc/progress/task_queue.h"
#include "rpc/progress/turns.h"
#include "rpc/references/holder_updates.h"

namespace tensorcall::rpc {

// A holder may have passed a reference on just before it died, and the receiver's claim takes a moment.
inline constexpr int kTicksOfGrace = 2;

// A value, or why there is none.
struct Outcome {
  Value value;
  std::shared_ptr<const Failure> failure;
  // Set with the value, as it is settled.
  std::shared_ptr<Turn> turn;
};

class OwnerTable {
 public:
  struct Effects {
    std::vector<std::unique_ptr<Task>> due;
    std::vector<Value> freed;
  };

  // Counts what is here, apart from the holders.
  enum class Use : std::uint8_t { handle, maker };

  // `timeout_ticks` is how many ticks a member that is not known yet has to become so.
  OwnerTable(std::uint64_t self, int timeout_ticks) noexcept : self_(self), timeout_ticks_(timeout_ticks) {}

  void retain(const ReferenceId& id, Use use);
  void release(const ReferenceId& id, Use use);
  // For a value that this agent has asked of itself. It comes before `retain`.
  void promise(const ReferenceId& id) { entries_[id].is_promised = true; }

  // These need a use of the id. The first outcome counts.
  void settle(const ReferenceId& id, Outcome outcome);
  const std::optional<Outcome>& outcome(const ReferenceId& id) const { return entries_.at(id).outcome; }
  void when_settled(const ReferenceId& id, std::unique_ptr<Task> task);

  void apply(const Claims& claims);
  // Ends the holds of those who have gone.
  void tick(const std::function<Presence(std::uint64_t)>& presence_of);
  void expect_makers_only_from(const std::set<std::uint64_t>& creators);
  void clear();

  std::size_t size() const noexcept { return entries_.size(); }

  Effects effects;

 private:
  struct Entry {
    std::set<std::uint64_t> holders;
    int handles = 0;
    int makers = 0;
    // The creator will see to an outcome.
    bool is_promised = false;
    std::optional<Outcome> outcome;
    std::vector<std::unique_ptr<Task>> waiting;
  };
  using Entries = std::map<ReferenceId, Entry>;

  struct Holder {
    std::uint64_t sequence = 0;
    std::uint64_t announced = 0;
    bool may_hold = false;
    bool was_present = false;
    int ticks_away = 0;
    // What it held when it went, and others still did.
    std::vector<ReferenceId> suspended;
  };

  Entries::iterator find_or_add(const ReferenceId& id);
  void settle(Entry& entry, Outcome outcome);
  void drop(Entries::iterator entry, std::uint64_t holder);
  void review(Entries::iterator entry);
  void dispossess(std::uint64_t incarnation, Holder& holder);
  void reinstate(std::uint64_t incarnation, Holder& holder);

  const std::uint64_t self_;
  const int timeout_ticks_;
  Entries entries_;
  std::map<std::uint64_t, Holder> holders_;
};

}  // namespace tensorcall::rpc
