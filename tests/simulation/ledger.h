// Records every call, and fails the run as soon as one breaks a promise of the manual.
#pragma once

#include <deque>
#include <exception>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include <tensorcall/error.h>
#include <tensorcall/tensor.h>

#include "tests/simulation/call.h"
#include "tests/simulation/history.h"
#include "tests/simulation/scenario.h"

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

  void on_handler_start(Call& call, int rank);
  void on_handler_end(const Call& call);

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

  [[noreturn]] static void fail(const std::string& kind, const Call& call, const std::string& what);

 private:
  struct SerialFunction {
    const Call* running = nullptr;
    std::vector<const Call*> ran;
  };

  void end(Call& call, const Wait& wait, const std::string& how);
  void check_order(const Call& call) const;
  bool explains(const Call& call, const std::exception& error) const;
  bool may_be_lost(const Call& call) const;
  bool may_fail_unseen(const Call& call) const;

  const Scenario& scenario_;
  History& history_;
  std::deque<Call> calls_;
  // These are by process.
  std::map<std::pair<int, Function>, SerialFunction> serial_functions_;
  std::map<int, int> running_handlers_;
};

}  // namespace tensorcall::simulation
