#include "training/sync/chunk.h"

#include "training/sync/sparse_delta.h"

namespace tensorcall::training {

Chunk::Chunk(Buffer bytes, std::uint64_t since, std::weak_ptr<const Change> change) noexcept
    : since_(since),
      change_(std::move(change)),
      digest_(digest_of(bytes.bytes())),
      bytes_(std::move(bytes)) {}

// A long line of successors must not take a frame of the stack for each.
Chunk::~Chunk() {
  for (std::shared_ptr<Chunk> next = std::move(successor_); next.use_count() == 1;) {
    std::unique_lock lock(next->mutex_);
    std::shared_ptr<Chunk> after = std::move(next->successor_);
    lock.unlock();
    next = std::move(after);
  }
}

std::shared_ptr<Chunk> Chunk::patch(Chunk& old, Buffer bytes, std::uint64_t since,
                                    const std::shared_ptr<const Change>& change, ChunkMemory& memory) {
  auto next = std::make_shared<Chunk>(Buffer(), since, change);
  const std::lock_guard lock(old.mutex_);
  // Any other holder is sending them, or is reading an earlier version through them.
  const bool hands_on = bytes.data() == old.bytes_.data() && bytes.storage()->use_count() == 2;
  next->bytes_ = hands_on ? std::move(bytes) : memory.copy_of(bytes.bytes());
  apply_sparse(change->delta.bytes, next->bytes_.bytes());
  next->digest_ = digest_of(next->bytes_.bytes());
  old.bytes_ = {};
  old.successor_ = next;
  old.undo_ = change->delta.bytes;
  return next;
}

Deltas Chunk::deltas_since(std::uint64_t version) const {
  Deltas deltas;
  for (auto change = change_.lock(); change; change = change->earlier.lock()) {
    deltas.push_back(change->delta);
    if (change->from <= version) return deltas;
  }
  return {};
}

Buffer Chunk::bytes() const {
  std::vector<Bytes> undos;
  Buffer latest;
  std::shared_ptr<const Chunk> held;
  for (const Chunk* chunk = this; chunk != nullptr; chunk = held.get()) {
    std::unique_lock lock(chunk->mutex_);
    std::shared_ptr<const Chunk> next = chunk->successor_;
    if (next) undos.push_back(chunk->undo_);
    latest = chunk->bytes_;
    lock.unlock();
    held = std::move(next);
  }
  if (undos.empty()) return latest;
  Buffer own = Buffer::copy_of(latest.bytes());
  for (const Bytes& undo : undos) apply_sparse(undo, own.bytes());
  return own;
}

void Chunk::drop_bytes() noexcept {
  const std::lock_guard lock(mutex_);
  bytes_ = {};
}

Bytes Chunk::read(DType dtype, const Shape& shape, const Box& box) const {
  if (box.extent == shape) return Bytes(bytes());
  Buffer part = Buffer::allocate(box.numel() * element_size(dtype));
  gather(Tensor(bytes(), dtype, shape), box, part.data());
  return Bytes(std::move(part));
}

Digest Chunk::digest(DType dtype, const Shape& shape, const Box& box) const {
  if (box.extent == shape) return digest_;
  std::unique_lock lock(mutex_);
  if (const auto found = digests_of_boxes_.find(box); found != digests_of_boxes_.end()) return found->second;
  lock.unlock();
  const Digest digest = digest_of(read(dtype, shape, box).buffer().bytes());
  lock.lock();
  return digests_of_boxes_[box] = digest;
}

}  // namespace tensorcall::training
