#include "training/sync/round.h"

#include <algorithm>

namespace tensorcall::training {

void Round::add(int rank, const Changes& changes, double weight) {
  require_weight(weight);
  const Layout& layout = base_->layout;
  std::vector<Bytes> decoded;
  for (const auto& [index, change] : changes) {
    if (index >= layout.size() || layout[index].tied_to)
      throw SerializationError("an update has a tensor that the model lacks");
    const Bytes base = change.encoding == Encoding::plain ? Bytes() : base_->elements(index);
    decoded.push_back(decode(layout[index], base, change));
    means_.try_emplace(index, layout[index], index, integers_);
  }
  ++updates_by_rank_[rank];
  ++updates_;
  if (weight == 0) return;
  weight_ += weight;
  auto elements = decoded.begin();
  for (const auto& [index, change] : changes) {
    const DType dtype = is_lossy(change.encoding) ? DType::float32 : layout[index].dtype;
    means_.at(index).add(elements++->data(), dtype, weight);
  }
}

std::vector<int> Round::missing(const std::vector<int>& ranks) const {
  std::map<int, int> unmatched = updates_by_rank_;
  std::vector<int> missing;
  for (const int rank : ranks) {
    if (unmatched[rank]-- <= 0) missing.push_back(rank);
  }
  return missing;
}

RoundResult Round::finish(const std::vector<int>& ranks) && {
  const auto fill = [&](std::size_t index, std::byte* out) {
    const auto found = means_.find(index);
    if (found == means_.end() || found->second.weight() == 0) {
      std::ranges::copy(base_->elements(index).buffer().bytes(), out);
      return;
    }
    // For all the updates that left it alone. If none did, both sums have the same terms, and are equal.
    Mean& mean = found->second;
    if (weight_ > mean.weight())
      mean.add(base_->elements(index).data(), base_->layout[index].dtype, weight_ - mean.weight());
    mean.write(out);
  };
  return {make_tensors(base_->layout, base_->metadata, fill), updates_, weight_, missing(ranks)};
}

}  // namespace tensorcall::training
