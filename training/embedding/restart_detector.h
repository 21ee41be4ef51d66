// Tells a table's server whether it has taken the place of one whose rows were in use. Only an elastic group
// lets a rank come back. Thread-safe.
//
// A client opens the table on every server before its first call. So there was an earlier server if a call
// comes from a rank that has not opened it here, or if a member has used the table before anyone has.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "training/condition.h"
#include "training/service.h"

namespace tensorcall::training {

// Longer than the first `open` may wait for the members.
inline constexpr Duration kOpenTimeout = std::chrono::seconds(10);

// Whether this rank has opened the table, or served a call to it. It outlives the table's object.
using Used = std::shared_ptr<std::atomic<bool>>;

// Lets servers ask this rank for that.
Used serve_used(const Service& service);

class RestartDetector {
 public:
  RestartDetector(Service service, Used used, std::function<void()> on_restart);

  // The first of these asks the members, and the others wait for it.
  void open(int rank);
  // Before each call that reads or changes rows.
  void check(int rank);

 private:
  bool was_used_by_a_member() const;

  const Service service_;
  const Used used_;
  const std::function<void()> on_restart_;
  const std::shared_ptr<std::atomic<Clock::time_point>> joined_at_;

  std::mutex mutex_;
  Condition changed_;
  bool is_asking_ = false;
  std::set<int> opened_by_;
};

}  // namespace tensorcall::training
