// A pull that hands a version over in new tensors, a few at a time. One thread at a time.
#pragma once

#include <optional>

#include "training/sync/replica.h"

namespace tensorcall::training {

class BucketPull {
 public:
  // With `keeps_copy`, the replica's own copy is brought up to date at once, and the buckets come from that.
  BucketPull(Replica& replica, const PullOptions& options, bool keeps_copy, const ChooseRegion& choose);

  std::uint64_t number() const noexcept { return listings_.front()->stamp.number; }
  bool is_at_end() const noexcept { return next_ == layout_.size(); }
  std::optional<TensorDict> next();

 private:
  TensorDict fetch(std::size_t first, std::size_t end);

  Replica& replica_;
  // Only while there is more to fetch.
  std::optional<Replica::Pull> pull_;
  Layout layout_;
  Listings listings_;
  std::vector<Landing> landings_;
  std::size_t bytes_ = 0;
  std::size_t next_ = 0;
};

}  // namespace tensorcall::training
