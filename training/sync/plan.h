// Works out which blocks of which publishers a destination's tensors are made of.
#pragma once

#include <cstddef>
#include <vector>

#include "training/sync/catalog.h"
#include "training/sync/weights.h"

namespace tensorcall::training {

// A block, and a place where it belongs.
struct Landing {
  std::size_t source = 0;
  std::size_t block = 0;
  Place place;
};

class Plan {
 public:
  // What a target has of a source's piece.
  struct Share {
    std::size_t target;
    std::size_t source;
    Piece piece;
    // Adding this to a position in the source's tensor gives that in the target.
    Shape shift;
  };

  // `targets` must outlive this. If `is_strict`, they and the catalog must have the same tensors. Throws
  // SerializationError if they do not fit it.
  Plan(Catalog& catalog, const Layout& targets, bool is_strict);

  // By source.
  const std::vector<Selection>& selections() const noexcept { return selections_; }
  // Once those are listed. In the targets' order, and once for targets that are tied. Throws
  // SerializationError if their sources differ.
  std::vector<Landing> landings(const Listings& listings) const;
  // The same without blocks. Nothing if targets that are tied have different sources, since only digests can
  // tell whether those are equal.
  std::optional<std::vector<Share>> shares_to_copy() const;

 private:
  void add(std::size_t target, const Catalog::Holdings& holdings);
  void select(const Catalog& catalog, bool is_everything);

  const Layout& targets_;
  // By target: the first of those that are tied to it and published, which is written for them all.
  std::vector<std::optional<std::size_t>> stand_ins_;
  std::vector<Share> shares_;
  std::vector<Selection> selections_;
};

}  // namespace tensorcall::training
