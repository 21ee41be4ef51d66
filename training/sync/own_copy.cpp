#include "training/sync/own_copy.h"

#include <algorithm>
#include <map>

namespace tensorcall::training {
namespace {

std::vector<Digest> beginnings_of(const Layout& layout, const Listings& listings,
                                  const std::vector<Landing>& landings) {
  std::vector<Digest> digests(layout.size());
  for (const auto& [source, block, place] : landings) {
    if (digests[place.tensor] == Digest()) digests[place.tensor] = listings[source]->digests[block];
  }
  return digests;
}

// For each tensor, the index that it had before. Named ones are found by name. In a list, one that is
// unchanged is found by its elements, and any other by its place.
std::vector<std::optional<std::size_t>> find_origins(const Layout& before, const std::vector<Digest>& began,
                                                     const Layout& layout,
                                                     const std::vector<Digest>& begins) {
  using Key = std::pair<std::string_view, Digest>;
  const auto key = [](const Form& form, Digest digest) {
    return Key(form.name, form.name.empty() ? digest : Digest());
  };
  std::vector<std::optional<std::size_t>> origins(layout.size());
  std::vector<bool> is_taken(before.size());
  const auto claim = [&](std::size_t i, std::size_t old) {
    if (origins[i] || old >= before.size() || is_taken[old] || before[old] != layout[i]) return;
    origins[i] = old;
    is_taken[old] = true;
  };
  if (layout != before) {
    std::multimap<Key, std::size_t> by_key;
    for (std::size_t old = 0; old != before.size(); ++old) by_key.emplace(key(before[old], began[old]), old);
    for (std::size_t i = 0; i != layout.size(); ++i) {
      for (auto [each, end] = by_key.equal_range(key(layout[i], begins[i])); each != end && !origins[i];
           ++each)
        claim(i, each->second);
    }
  }
  for (std::size_t i = 0; i != layout.size(); ++i) claim(i, i);
  return origins;
}

}  // namespace

OwnCopy::OwnCopy(const Catalog& catalog, Layout layout, const Listings& listings,
                 std::vector<Landing> landings, const OwnCopy* old)
    : layout_(std::move(layout)),
      beginnings_(beginnings_of(layout_, listings, landings)),
      model_([&] {
        TensorDict model = make_tensors(layout_, catalog.metadata(), [](std::size_t, std::byte*) {});
        if (old == nullptr) return model;
        const auto origins = find_origins(old->layout_, old->beginnings_, layout_, beginnings_);
        for (std::size_t i = 0; i != layout_.size(); ++i) {
          Tensor& tensor = model.tensors[i].second;
          if (origins[i]) tensor = old->model_.tensors[*origins[i]].second;
          if (layout_[i].tied_to) tensor = model.tensors[*layout_[i].tied_to].second;
        }
        return model;
      }()),
      destination_(model_, listings, std::move(landings)) {}

TensorDict OwnCopy::clone(std::size_t first, std::size_t end) const {
  TensorDict model{{}, model_.metadata};
  for (std::size_t i = first; i != end; ++i) {
    const std::optional<std::size_t> tie = layout_[i].tied_to;
    model.tensors.emplace_back(layout_[i].name, tie && *tie >= first ? model.tensors[*tie - first].second
                                                                     : model_.tensors[i].second.clone());
  }
  return model;
}

}  // namespace tensorcall::training
