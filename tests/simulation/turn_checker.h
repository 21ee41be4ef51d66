// Checks that serial functions and actors run one call at a time, in each sender's order.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "tests/simulation/call.h"
#include "tests/simulation/history.h"

namespace tensorcall::simulation {

// Each method is for the thread on which the event happens.
class TurnChecker {
 public:
  explicit TurnChecker(const History& history) : history_(history) {}

  // These are around a call. A method lends its actor's turn for as long as it is in a blocking one.
  void on_call(const Call& call);
  void on_end(const Call& call);

  // The rows of a batch count as one handler, which goes by the first of them.
  void on_handler_start(const std::vector<Call*>& calls);
  void on_handler_end(const Call& first);

 private:
  struct Holder {
    const Call* call;
    bool lends = false;
  };

  // The handlers that are in the call's turns, innermost last.
  std::vector<Holder>& holders_of_function(const Call& call);
  std::vector<Holder>& holders_of_object(const Call& call);
  static void enter(std::vector<Holder>& holders, const Call& call);
  void check_order(const Call& call) const;

  const History& history_;
  // All three are by process. An object goes by the call that has made it.
  std::map<std::pair<int, Function>, std::vector<Holder>> functions_;
  std::map<std::pair<int, const Call*>, std::vector<Holder>> objects_;
  std::map<int, std::vector<const Call*>> started_;
};

}  // namespace tensorcall::simulation
