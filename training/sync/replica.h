// A peer's side of a ModelSync: the version that it holds, against which it gets and sends changes.
// Thread-safe.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "training/service.h"
#include "training/sync/snapshot.h"

namespace tensorcall::training {

class Replica {
 public:
  Replica(Service service, const SyncOptions& options) : service_(std::move(service)), options_(options) {}

  Version pull(std::uint64_t after);
  bool push(const Version& trained, double weight);
  bool has_missed_a_round() const noexcept { return has_missed_a_round_; }

 private:
  // What top-k has left out so far, by the tensors' indices.
  using Unsent = std::map<std::size_t, std::vector<float>>;

  std::shared_ptr<const Snapshot> held();
  Patch get(Stamp held, std::uint64_t after) const;
  Changes encode(const Snapshot& base, const TensorDict& model, Unsent& unsent);
  bool upload(Stamp base, const Changes& changes, double weight) const;

  const Service service_;
  const SyncOptions options_;
  std::atomic<bool> has_missed_a_round_{false};

  std::mutex mutex_;
  std::shared_ptr<const Snapshot> held_ = std::make_shared<Snapshot>();
  Unsent unsent_;
  // Held through a push with top-k, since each goes on from what the last has left.
  std::mutex feedback_mutex_;
};

}  // namespace tensorcall::training
