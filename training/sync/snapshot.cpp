#include "training/sync/snapshot.h"

#include <algorithm>

namespace tensorcall::training {
namespace {

// A block, and the chunk that has it.
struct Located {
  Located(const Snapshot& snapshot, const Block& block)
      : dtype(snapshot.layout[block.tensor].dtype),
        chunk(*snapshot.chunks[snapshot.entries[block.tensor].first_chunk + block.chunk]),
        whole(Chunks(snapshot.layout[block.tensor])[block.chunk]),
        box(block.box.relative_to(whole.start)) {}

  // None unless they can be sent for this block, and save half of it or are compressed.
  Deltas deltas_since(std::uint64_t base) const {
    Deltas deltas = chunk.deltas_since(base);
    std::size_t size = 0;
    for (const EncodedBlock& delta : deltas) size += delta.bytes.size();
    const bool are_sparse = std::ranges::all_of(
        deltas, [](const EncodedBlock& delta) { return delta.encoding == Encoding::sparse; });
    if (are_sparse ? 2 * size > whole.numel() * element_size(dtype) : deltas.size() != 1 || !is_whole())
      deltas.clear();
    return deltas;
  }
  bool is_whole() const noexcept { return box.extent == whole.extent; }

  const DType dtype;
  const Chunk& chunk;
  const Box whole;
  const Box box;
};

}  // namespace

LayoutPatch Snapshot::layout_since(std::uint64_t base) const {
  LayoutPatch patch{layout.size()};
  if (metadata_changed > base) patch.metadata.push_back(metadata);
  for (std::size_t i = 0; i != layout.size(); ++i) {
    if (entries[i].placed > base) patch.forms.emplace_hint(patch.forms.end(), i, layout[i]);
  }
  return patch;
}

std::vector<Listed> Snapshot::list(const Blocks& blocks, std::uint64_t base) const {
  std::vector<Listed> listed;
  for (std::uint32_t i = 0; i != blocks.size(); ++i) {
    const Entry& entry = entries[blocks[i].tensor];
    const bool is_new = entry.placed > base;
    if (!is_new && chunks[entry.first_chunk + blocks[i].chunk]->since() <= base) continue;
    const Located at(*this, blocks[i]);
    std::size_t delta_size = 0;
    if (!is_new) {
      for (const EncodedBlock& delta : at.deltas_since(base))
        delta_size += delta.bytes.size() * at.box.numel() / at.whole.numel() + 1;
    }
    listed.push_back(
        {i, static_cast<std::uint32_t>(delta_size), at.chunk.digest(at.dtype, at.whole.extent, at.box)});
  }
  return listed;
}

EncodedBlock Snapshot::read(const Block& block, std::uint64_t base, SparseEncoder& encoder) const {
  const Located at(*this, block);
  const Deltas deltas = base != 0 ? at.deltas_since(base) : Deltas();
  if (deltas.empty()) return {Encoding::plain, at.chunk.read(at.dtype, at.whole.extent, at.box)};
  if (deltas.size() == 1 && at.is_whole()) return deltas[0];
  std::vector<Bytes> steps(deltas.size());
  std::ranges::transform(deltas, steps.begin(), &EncodedBlock::bytes);
  return {Encoding::sparse, encoder.restrict(steps, at.whole.extent, at.box, element_size(at.dtype))};
}

Bytes Snapshot::elements(std::size_t tensor) const {
  Buffer all = Buffer::allocate(layout[tensor].nbytes());
  std::byte* out = all.data();
  for (const auto& chunk :
       std::span(chunks).subspan(entries[tensor].first_chunk, Chunks(layout[tensor]).size()))
    out = std::ranges::copy(chunk->bytes().bytes(), out).out;
  return Bytes(std::move(all));
}

}  // namespace tensorcall::training
