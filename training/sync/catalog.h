// The whole tensors of one version, and the publishers that hold them or their shards.
#pragma once

#include <cstddef>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "training/sync/source.h"

namespace tensorcall::training {

class Catalog {
 public:
  struct Holding {
    std::size_t source;
    std::size_t tensor;
    const Form* form;
  };
  using Holdings = detail::SmallVector<Holding, 1>;

  // The listings must outlive this. Throws UsageError if they disagree on a tensor.
  explicit Catalog(std::vector<const Listing*> listings);

  std::size_t size() const noexcept { return entries_.size(); }
  std::size_t sources() const noexcept { return listings_.size(); }
  const Listing& listing(std::size_t source) const noexcept { return *listings_[source]; }
  const Value& metadata() const noexcept { return listings_.front()->metadata; }

  // Of shards that several publishers hold, this has one.
  const Holdings& holdings(std::size_t entry) const noexcept { return entries_[entry]; }
  // As a receiver of whole tensors has them, or of the regions that it chooses. Throws UsageError.
  Layout layout(const ChooseRegion& choose = {}) const;
  // The entry of a destination's tensor: by its name or, in a list, by its index.
  std::optional<std::size_t> find(const Form& form, std::size_t index);

 private:
  void merge(std::size_t source);
  void choose_among_replicas(std::size_t entry);

  const std::vector<const Listing*> listings_;
  std::vector<Holdings> entries_;
  // Filled when it is first needed.
  std::unordered_map<std::string_view, std::size_t> by_name_;
};

}  // namespace tensorcall::training
