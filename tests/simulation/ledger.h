// Records every call, and fails the run as soon as one breaks a promise of the manual.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <string>
#include <vector>

#include <tensorcall/error.h>
#include <tensorcall/tensor.h>

#include "tests/simulation/call.h"
#include "tests/simulation/history.h"
#include "tests/simulation/scenario.h"
#include "tests/simulation/turn_checker.h"

namespace tensorcall::simulation {

// How long the library may leave a call waiting while nothing goes on. The manual's longest pause is 100 ms.
inline constexpr Duration kLongestIdleWait = 400ms;

// A tensor whose bytes tell which call it belongs to.
Tensor payload(int id, int bytes);
bool is_payload(const Tensor& tensor, int id, int bytes);

class Ledger {
 public:
  // When the program began to wait for a result.
  struct Wait {
    Time since;
    Duration idle_time;
    // A continuation may have to queue, so only a thread that blocks sees when the call ends.
    bool blocks;
  };

  Ledger(const Scenario& scenario, History& history) : scenario_(scenario), history_(history) {}

  Call& add(Call call);
  Call& find(int id) { return calls_.at(id); }
  int count() const { return static_cast<int>(calls_.size()); }
  void on_accepted(Call& call) const { call.accepted_before = count(); }

  // A handler runs for one call, or for the rows of a batch.
  void on_handler_start(const std::vector<Call*>& calls, int rank);
  void on_handler_end(const std::vector<Call*>& calls);
  // Sleeps, as their handler or their reader.
  void work_for(const std::vector<Call*>& calls, Duration duration);

  Wait begin_wait(bool blocks) { return {kernel::now(), history_.idle_time(), blocks}; }
  void on_result(Call& call, const Wait& wait, const Tensor& result);
  void on_error(Call& call, const Wait& wait, const std::exception& error);

  // Whether a live process waits for a result or runs a handler.
  bool is_busy() const;
  // Whether this process would risk a deadlock of its own making by calling that serial function on that
  // value.
  bool could_invert_turns(const Call& maker, Function function) const;
  // For when all members have shut down.
  void check_nothing_is_left() const;

 private:
  void end(Call& call, const Wait& wait, const std::string& how);
  void check_batch(const std::vector<Call*>& rows) const;
  void check_wait(const Call& call, Time end, const std::string& kind) const;
  bool explains(const Call& call, const std::exception& error) const;
  bool may_be_lost(const Call& call) const;
  bool may_fail_unseen(const Call& call) const;

  const Scenario& scenario_;
  History& history_;
  std::deque<Call> calls_;
  TurnChecker turns_{history_};
  // By process.
  std::map<int, int> running_handlers_;
};

}  // namespace tensorcall::simulation
