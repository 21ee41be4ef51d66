// Lets calls run one at a time. A call may need its function's turn, its object's, or both. It takes both
// together, so one that waits holds nothing that another could need, and waiting takes no thread.
// Thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/detail/pending.h>

#include "rpc/progress/task_queue.h"

namespace tensorcall::rpc {

class Scheduler;
class Turn;

// What one call needs. Only Turns changes it once it has been to `acquire`.
struct TurnClaim {
  bool empty() const noexcept { return of_function == nullptr && !of_object; }

  Turn* of_function = nullptr;
  std::shared_ptr<Turn> of_object;
  // Unless 0, calls that have the same number hold the turns together, as fetches do, or the calls of a
  // batch.
  std::uint64_t shared_as = 0;
  // A blocking call continues its handler's chain, and enters an object whose turn that chain has lent, as it
  // would if it were local. A call that gets an object's turn for itself and has no chain begins one.
  std::uint64_t chain = 0;

  bool is_waiting = false;
  bool holds_function = false;
  bool holds_object = false;
  bool has_lent = false;
  // How many held the object's turn once it did.
  int depth = 0;
  // How often it has been offered one turn while the other was taken.
  int misses = 0;
};

class Turn {
 public:
  explicit Turn(std::uint64_t id = 0) noexcept : id(id) {}

  // Of a function's turn, from its name.
  const std::uint64_t id;

 private:
  friend class Turns;

  struct Waiter {
    TurnClaim* claim;
    std::unique_ptr<Task> task;
  };

  int holders_ = 0;
  int lenders_ = 0;
  // Lenders that wait to have it back.
  std::vector<detail::Ref<detail::Pending>> reclaimers_;
  // Those of the claim that took it.
  std::uint64_t shared_as_ = 0;
  std::uint64_t chain_ = 0;
  // Empty unless it has holders.
  std::list<Waiter> waiting_;
};

class Turns {
 public:
  // The turn that a call waits for, and those of its function and its object that it holds. Any may be null.
  struct Status {
    const Turn* wanted = nullptr;
    std::array<const Turn*, 2> held{};
  };

  explicit Turns(Scheduler& scheduler);

  // Returns false if the call must wait. `make_task` is then called, and its task, which must keep the claim
  // alive, is posted once that holds its turns. If it makes none, the call goes on without them.
  template <class MakeTask>
  bool acquire(TurnClaim& claim, MakeTask make_task) {
    const std::lock_guard lock(mutex_);
    Turn* taken = obstacle(claim, nullptr);
    if (taken == nullptr) {
      hold(claim);
    } else if (std::unique_ptr<Task> task = make_task()) {
      claim.is_waiting = true;
      taken->waiting_.push_back({&claim, std::move(task)});
    }
    return !claim.is_waiting;
  }
  // If the call waits, this posts its task without the turns.
  void withdraw(TurnClaim& claim) noexcept;
  // Does nothing unless it holds them. `ends_task` says that the current task is about to end.
  void release(TurnClaim& claim, bool ends_task = false) noexcept;
  bool is_held_by(const Turn& turn, std::uint64_t chain) noexcept;
  bool is_wanted(const TurnClaim& claim) noexcept;
  // Any thread may ask this of a claim, even before that has been to `acquire`.
  Status status_of(const TurnClaim& claim) noexcept;

  // Around a blocking call, which may come back to the object. The first returns whether the second must
  // follow. That waits until all that came back have ended, since a call that has timed out may still be
  // running.
  bool lend(TurnClaim& claim) noexcept;
  void reclaim(TurnClaim& claim) noexcept;

 private:
  static Turn* obstacle(const TurnClaim& claim, const Turn* offered) noexcept;
  static void hold(Turn& turn, const TurnClaim& claim) noexcept;
  void hold(TurnClaim& claim) noexcept;
  void pass_on(Turn& turn, TaskQueue& admitted) noexcept;
  void admit_chain(Turn& turn, TaskQueue& admitted) noexcept;

  Scheduler& scheduler_;
  std::mutex mutex_;
  std::uint64_t last_chain_;
};

}  // namespace tensorcall::rpc
