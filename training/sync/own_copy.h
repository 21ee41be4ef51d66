// The copy of a version that a receiver keeps if it has nowhere else to apply a delta, or sends deltas
// itself.
#pragma once

#include "training/sync/pull_target.h"

namespace tensorcall::training {

class OwnCopy {
 public:
  // For the listed version, of which the plan selects all. It takes over those of the old copy's tensors that
  // are likely to be of use, and its other tensors hold nothing.
  OwnCopy(const Catalog& catalog, Layout layout, const Listings& listings, std::vector<Landing> landings,
          const OwnCopy* old);

  const Layout& layout() const noexcept { return layout_; }
  const TensorDict& model() const noexcept { return model_; }
  PullTarget& destination() noexcept { return destination_; }

  // New tensors, for a range of its own.
  TensorDict clone(std::size_t first, std::size_t end) const;

 private:
  const Layout layout_;
  // Of each tensor's first block. In a list, that tells a tensor which has moved.
  std::vector<Digest> beginnings_;
  const TensorDict model_;
  PullTarget destination_;
};

}  // namespace tensorcall::training
