// On a table's lead server: holds each trainer's push until all have come. No thread waits for that, since
// the push or the loss that completes a step also runs it. Thread-safe.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "training/embedding/part.h"
#include "training/service.h"

namespace tensorcall::training {

class Steps {
 public:
  struct Push {
    Responder<int> responder;
    ServedCall call;
    RowValues gradients;
    double lr;
    // Names what the trainer has staged on the other servers.
    std::uint64_t ticket;
  };
  // By rank.
  using Pushes = std::map<int, Push>;

  Steps(Service service, const TableSpec& spec, std::function<void(const Pushes&)> apply);

  void push(Push push);
  void excuse(int rank);
  // After the group's members have changed.
  void review();
  // The trainers that the step waits for.
  std::vector<int> missing();

 private:
  std::vector<int> missing_locked() const;
  void advance(std::unique_lock<std::mutex> lock);

  const Service service_;
  const std::vector<int> trainers_;
  const bool shrinks_;
  const std::function<void(const Pushes&)> apply_;

  std::mutex mutex_;
  Pushes pushes_;
  // Those that steps go on without, until they push again.
  std::set<int> excused_;
  // Those whose absence fails every step.
  std::vector<int> lost_;
};

}  // namespace tensorcall::training
