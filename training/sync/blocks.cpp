#include "training/sync/blocks.h"

namespace tensorcall::training {

Blocks::Blocks(const Layout& layout, const Selection& selection) {
  if (!selection) {
    blocks_.reserve(layout.size());
    for (std::size_t tensor = 0; tensor != layout.size(); ++tensor) add(tensor, layout[tensor], nullptr);
    return;
  }
  for (const auto& [tensor, box] : *selection) {
    if (tensor >= layout.size() || box.start.size() != layout[tensor].shape.size() ||
        box.extent.size() != box.start.size()) {
      throw SerializationError("a receiver asked for a tensor that the model lacks");
    }
    add(tensor, layout[tensor], &box);
  }
}

void Blocks::add(std::size_t tensor, const Form& form, const Box* box) {
  const Chunks chunks(form);
  for (std::size_t chunk = 0; chunk != chunks.size() && !form.tied_to; ++chunk) {
    if (std::optional<Box> part = box != nullptr ? intersect(chunks[chunk], *box) : chunks[chunk])
      blocks_.push_back({tensor, chunk, std::move(*part)});
  }
  ends_.push_back(blocks_.size());
}

}  // namespace tensorcall::training
