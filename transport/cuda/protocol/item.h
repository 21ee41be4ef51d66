// One device buffer of an outgoing frame, and how it gets out of its sender's memory.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <utility>

#include <tensorcall/tensor.h>

#include "transport/cuda/memory/fence.h"
#include "transport/cuda/memory/pool.h"

namespace tensorcall::transport::cuda {

struct Item {
  enum class Grant : std::uint8_t { copy, gift, share };

  Access access() const noexcept { return grant == Grant::share ? Access::read : Access::write; }

  Gpu* gpu = nullptr;
  // On that GPU, or in pinned memory.
  std::byte* data = nullptr;
  std::size_t size = 0;
  // Keeps the bytes.
  std::shared_ptr<const void> owner;
  // Set if a peer may map them. Otherwise they leave piece by piece.
  const Range* range = nullptr;
  Grant grant = Grant::copy;
  // Whether they are still the sender's own, which it leaves alone only for as long as it waits.
  bool is_borrowed = false;
  // Whether they are in pinned memory.
  bool is_spilled = false;
  // Set until the elements of a view with gaps have been gathered. The owner keeps it.
  const detail::TensorBody* view = nullptr;
};

// Makes items refer to copies of their bytes. For one thread.
class Copier {
 public:
  using StreamOf = std::function<Stream(Gpu&)>;

  // `copied` covers the copies' streams, and keeps the memory at both of their ends.
  Copier(Pool& pool, Purpose purpose, StreamOf stream_of, Fence& copied) noexcept
      : pool_(pool), purpose_(purpose), stream_of_(std::move(stream_of)), copied_(copied) {}

  // Queues copies into the pool. Returns false, and does nothing, if a GPU is short of room.
  bool copy_on_gpu(std::span<Item* const> items);
  // Failing that, it queues them into pinned host memory. Throws DeviceError if that is short too.
  void copy(std::span<Item* const> items);

  // Queues copies into a slot of pinned memory. Returns false, and does nothing, unless the items are few and
  // small, and a slot is free.
  bool copy_if_small(std::span<Item* const> items);

 private:
  void spill(std::span<Item* const> items);
  void copy_to_host(std::span<Item* const> items, const std::shared_ptr<std::byte>& memory);
  Stream keep_both_ends(const Item& item, const std::shared_ptr<const void>& target);

  Pool& pool_;
  const Purpose purpose_;
  const StreamOf stream_of_;
  Fence& copied_;
};

}  // namespace tensorcall::transport::cuda
