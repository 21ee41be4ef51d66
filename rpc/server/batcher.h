// Collects the calls of one batched handler, and runs those of the same form as one. Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/options.h>

#include "core/values/stacking.h"
#include "rpc/progress/run_time.h"
#include "rpc/progress/strand.h"
#include "rpc/progress/turns.h"

namespace tensorcall::rpc {

class Answer;
struct Overload;

class Batcher {
 public:
  Batcher(Overload& overload, const Batch& limits) noexcept : overload_(overload), limits_(limits) {}

  // In the place of the handler. With `has_subject`, the first argument is the value of a reference, which is
  // not stacked. Throws WrongArgumentsError.
  void add(Answer& call, detail::Values arguments, bool has_subject);

 private:
  struct Group;
  class GroupAnswer;

  void run(Group& group) noexcept;

  // These need the lock.
  std::shared_ptr<Group> group_for(Answer& call, const detail::Values& arguments, std::size_t stacked_from);
  std::shared_ptr<Strand> strand_for(const TurnClaim& turns);
  // Each does the same to the older batches that share its turn.
  void make_due(const std::shared_ptr<Group>& group);
  void close(const Group& group);
  void post(const std::shared_ptr<Group>& group);

  Overload& overload_;
  const Batch limits_;
  RunTime run_time_;

  std::mutex mutex_;
  // Those that have room, and have not started.
  std::vector<std::shared_ptr<Group>> open_;
  std::map<const Turn*, std::weak_ptr<Strand>> strands_;
};

}  // namespace tensorcall::rpc
