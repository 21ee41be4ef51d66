#include "training/sync/snapshot.h"

#include <algorithm>
#include <unordered_map>

namespace tensorcall::training {
namespace {

// For each tensor, the index that it had before. Named ones are found by name. In a list, one that is
// unchanged is found by its elements, and any other by its place.
std::vector<std::optional<std::size_t>> find_origins(const Snapshot& before, const Layout& layout,
                                                     const std::vector<Bytes>& elements) {
  std::unordered_multimap<std::string_view, std::size_t> by_name;
  for (std::size_t i = 0; i != before.layout.size(); ++i) by_name.emplace(before.layout[i].name, i);
  std::vector<std::optional<std::size_t>> origins(layout.size());
  std::vector<bool> is_taken(before.layout.size());
  const auto claim = [&](std::size_t i, std::size_t old, bool if_unchanged) {
    if (origins[i] || old >= is_taken.size() || is_taken[old] || before.layout[old] != layout[i]) return;
    if (if_unchanged && before.elements[old] != elements[i]) return;
    origins[i] = old;
    is_taken[old] = true;
  };
  for (std::size_t i = 0; i != layout.size(); ++i) claim(i, i, layout[i].name.empty());
  for (std::size_t i = 0; i != layout.size(); ++i) {
    if (layout[i].name.empty() && layout == before.layout) break;
    for (auto [each, end] = by_name.equal_range(layout[i].name); each != end && !origins[i]; ++each)
      claim(i, each->second, layout[i].name.empty());
  }
  for (std::size_t i = 0; i != layout.size(); ++i) claim(i, i, false);
  return origins;
}

}  // namespace

Bytes bytes_of(const Tensor& tensor) { return Bytes(dense_on_host(tensor, "a model").buffer()); }

Snapshot Snapshot::patched(const Patch& patch) const {
  const auto require = [](bool holds) {
    if (!holds) throw SerializationError("the server's model does not fit the version that it was sent for");
  };
  require(patch.count <= layout.size() + patch.forms.size());
  Snapshot next{patch.stamp, layout, elements, patch.metadata.empty() ? metadata : patch.metadata.front(),
                ids};
  next.layout.resize(patch.count);
  next.elements.resize(patch.count);
  next.ids.resize(patch.count);
  std::unordered_map<TensorId, Bytes> held;
  for (std::size_t i = 0; i != ids.size() && !patch.forms.empty(); ++i) held[ids[i]] = elements[i];
  for (const auto& [index, placed] : patch.forms) {
    const auto& [form, id] = placed;
    require(index < patch.count && form.tied_to.value_or(0) < std::max<std::size_t>(index, 1));
    require(index != 0 || !form.tied_to);
    next.layout[index] = form;
    next.ids[index] = id;
    next.elements[index] = held[id];
  }
  for (const auto& [index, change] : patch.changes) {
    require(index < patch.count && !is_lossy(change.encoding));
    next.elements[index] = decode(next.layout[index], next.elements[index], change);
  }
  for (std::size_t i = 0; i != patch.count; ++i)
    require(next.layout[i].tied_to || next.elements[i].size() == next.layout[i].nbytes());
  return next;
}

TensorDict Snapshot::copy() const {
  return make_tensors(layout, metadata, [&](std::size_t index, std::byte* out) {
    std::ranges::copy(elements[index].buffer().bytes(), out);
  });
}

Published::Published(const Published& before, const TensorDict& model, bool compress)
    : Snapshot{{before.stamp.epoch, before.stamp.number + 1}, layout_of(model), {}, model.metadata},
      histories_(layout.size(), {stamp.number, stamp.number}),
      metadata_changed_(before.stamp.number != 0 && metadata == before.metadata ? before.metadata_changed_
                                                                                : stamp.number),
      last_id_(before.last_id_) {
  for (std::size_t i = 0; i != layout.size(); ++i)
    elements.push_back(layout[i].tied_to ? Bytes() : bytes_of(model.tensors[i].second));
  const auto origins = find_origins(before, layout, elements);
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const std::optional<std::size_t> old = origins[i];
    ids.push_back(old ? before.ids[*old] : ++last_id_);
    History& history = histories_[i];
    if (old && elements[i] == before.elements[*old]) {
      elements[i] = before.elements[*old];
      history = before.histories_[*old];
    } else {
      elements[i] = Bytes(std::span<const std::byte>(elements[i].buffer().bytes()));
      if (old) history.delta_from = before.histories_[*old].changed;
      if (old && compress) history.delta = encode_delta(layout[i], before.elements[*old], elements[i]);
    }
    history.placed = old == i ? before.histories_[i].placed : stamp.number;
  }
}

Patch Published::patch_for(Stamp held) const {
  const std::uint64_t number = held.epoch == stamp.epoch ? held.number : 0;
  Patch patch{stamp, layout.size()};
  if (metadata_changed_ > number) patch.metadata.push_back(metadata);
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const History& history = histories_[i];
    if (history.placed > number) patch.forms[i] = {layout[i], ids[i]};
    if (history.changed <= number || layout[i].tied_to) continue;
    const bool has_base = history.delta && history.delta_from <= number;
    patch.changes[i] = has_base ? *history.delta : Encoded{Encoding::plain, elements[i]};
  }
  return patch;
}

}  // namespace tensorcall::training
