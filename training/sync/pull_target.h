// Tensors that a pull writes a version to. One thread at a time.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "training/sync/plan.h"
#include "training/sync/relay.h"

namespace tensorcall::training {

// A block that must travel.
struct Need {
  std::size_t source = 0;
  std::size_t block = 0;
  bool is_delta = false;
  // On the wire, about.
  std::size_t size = 0;
  std::span<const Place* const> places;
};

// By source and block.
using FetchedBlocks = std::map<std::pair<std::size_t, std::size_t>, EncodedBlock>;

class PullTarget {
 public:
  // What the tensors are likely to hold, which says where reading them is worth its time. Nothing that they
  // are not seen to hold is relied on.
  enum class Contents : std::uint8_t { nothing, last_version, anything };

  // The model must outlive this.
  PullTarget(const TensorDict& model, Listings listings, std::vector<Landing> landings);

  std::size_t bytes() const noexcept { return bytes_; }
  // Of the blocks that lie in one piece. Empty unless all of it is in host memory.
  std::vector<Relay::Address> addresses(const FetchedBlocks& pending = {}) const;
  // Lets the relay read the tensors, and returns whether it can. After this, nothing else here may use them.
  bool hand_to(Relay& relay, const FetchedBlocks& pending = {}) const;

  // Finds what the tensors lack, in the order of the sources and blocks. That lasts until the next call.
  std::span<const Need> needs(Contents contents);
  // These go by pairs.
  void write(std::span<const Need> needs, std::span<const EncodedBlock> data);
  // From one with the same listings, as far as that has the blocks. Returns whether it has all.
  bool copy_from(PullTarget& other);

 private:
  const TensorDict& model_;
  const Listings listings_;
  std::vector<Landing> landings_;
  Weights weights_;
  std::size_t bytes_ = 0;
  std::vector<const Place*> stale_;
  std::vector<Need> needs_;
};

}  // namespace tensorcall::training
