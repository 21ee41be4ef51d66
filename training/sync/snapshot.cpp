#include "training/sync/snapshot.h"

#include <algorithm>

namespace tensorcall::training {

Bytes bytes_of(const Tensor& tensor) { return Bytes(dense_on_host(tensor, "a model").buffer()); }

Snapshot Snapshot::patched(const Patch& patch) const {
  const auto require = [](bool holds) {
    if (!holds) throw SerializationError("the server's model does not fit the version that it was sent for");
  };
  require(patch.count <= layout.size() + patch.forms.size());
  Snapshot next{patch.stamp, layout, elements, patch.metadata.empty() ? metadata : patch.metadata.front()};
  next.layout.resize(patch.count);
  next.elements.resize(patch.count);
  for (const auto& [index, form] : patch.forms) {
    require(index < patch.count && form.tied_to.value_or(0) < std::max<std::size_t>(index, 1));
    require(index != 0 || !form.tied_to);
    next.layout[index] = form;
    next.elements[index] = {};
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
                                                                                : stamp.number) {
  elements.resize(layout.size());
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const Bytes now = layout[i].tied_to ? Bytes() : bytes_of(model.tensors[i].second);
    const bool same_form = i < before.layout.size() && before.layout[i] == layout[i];
    if (same_form && now == before.elements[i]) {
      elements[i] = before.elements[i];
      histories_[i] = before.histories_[i];
      continue;
    }
    elements[i] = Bytes(std::span<const std::byte>(now.buffer().bytes()));
    if (!same_form) continue;
    histories_[i].formed = before.histories_[i].formed;
    histories_[i].delta_from = before.histories_[i].changed;
    if (compress) histories_[i].delta = encode_delta(layout[i], before.elements[i], elements[i]);
  }
}

Patch Published::patch_for(Stamp held) const {
  const std::uint64_t number = held.epoch == stamp.epoch ? held.number : 0;
  Patch patch{stamp, layout.size()};
  if (metadata_changed_ > number) patch.metadata.push_back(metadata);
  for (std::size_t i = 0; i != layout.size(); ++i) {
    const History& history = histories_[i];
    if (history.formed > number) patch.forms[i] = layout[i];
    if (history.changed <= number || layout[i].tied_to) continue;
    const bool has_base = history.delta && history.delta_from <= number;
    patch.changes[i] = has_base ? *history.delta : Encoded{Encoding::plain, elements[i]};
  }
  return patch;
}

}  // namespace tensorcall::training
