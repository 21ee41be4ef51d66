// The average of the updates to one version. One thread at a time.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "training/mean.h"
#include "training/sync/snapshot.h"

namespace tensorcall::training {

class Round {
 public:
  Round(std::shared_ptr<const Snapshot> base, Integers integers) noexcept
      : base_(std::move(base)), integers_(integers) {}

  // If it throws, nothing has changed.
  void add(int rank, const Changes& changes, double weight);

  Stamp stamp() const noexcept { return base_->stamp; }
  int updates() const noexcept { return updates_; }
  // A rank for each time that it is listed more often than it has pushed.
  std::vector<int> missing(const std::vector<int>& ranks) const;
  RoundResult finish(const std::vector<int>& ranks) &&;

 private:
  std::shared_ptr<const Snapshot> base_;
  Integers integers_;
  // Only of tensors that an update has changed, and only of those updates.
  std::map<std::size_t, Mean> means_;
  std::map<int, int> updates_by_rank_;
  int updates_ = 0;
  double weight_ = 0;
};

}  // namespace tensorcall::training
