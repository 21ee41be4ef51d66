// Reads and writes a user's tensors block by block, wherever they lie. Those on an accelerator pass through a
// window in batches, so that neither their size nor their number costs memory or calls. One thread at a time.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include <tensorcall/detail/accelerator.h>

#include "training/sync/box.h"
#include "training/sync/digest.h"
#include "training/sync/encodings.h"
#include "training/sync/sparse_delta.h"

namespace tensorcall::training {

// Part of a model's tensor, no larger than a chunk.
struct Place {
  std::size_t tensor = 0;
  Box box;
};

class Weights {
 public:
  using Places = std::span<const Place* const>;
  // Each callback gets an index into its Places. The bytes last until it returns.
  using Visit = std::function<void(std::size_t, std::span<const std::byte>)>;

  struct Write {
    const Place* place;
    const EncodedBlock* data;
  };

  // The model must outlive this.
  explicit Weights(const TensorDict& model);

  const Tensor& tensor(const Place& place) const noexcept { return model_.tensors[place.tensor].second; }
  std::size_t size_of(const Place& place) const noexcept {
    return place.box.numel() * element_size(tensor(place).dtype());
  }
  // Whether an accelerator can find its changes.
  bool is_computed_on(const Place& place);

  void read(Places places, const Visit& visit);
  // The same on several threads, each of which has an encoder.
  void scan(Places places,
            const std::function<void(std::size_t, std::span<const std::byte>, SparseEncoder&)>& visit);
  std::vector<Digest> digests(Places places);
  // Throws SerializationError for data that does not fit.
  void write(std::vector<Write> writes);
  // For places that are computed on: the delta from `before`, except where too many bytes differ.
  // Both functions are called on several threads.
  void compare(Places places, const std::function<Buffer(std::size_t)>& before,
               const std::function<void(std::size_t, Bytes)>& visit);

 private:
  // Places in a row that are on one accelerator and fit the window.
  struct Batch {
    detail::Accelerator::Batch merged;
    std::size_t first = 0;
    std::vector<std::size_t> offsets;
  };

  // Calls `work(weights, first, end)` for ranges of the places, on several threads unless there is an
  // accelerator.
  void share_out(Places places, const std::function<void(Weights&, std::size_t, std::size_t)>& work);
  // Calls `work(index, offset, encoder)` for each place of a batch, on several threads. The host's part of a
  // batch takes far longer than the device's.
  template <class Work>
  static void share_out(const Batch& batch, Work work);
  // Calls `on_host(index)` or `on_device(batch)` for all of them, in order.
  template <class OnHost, class OnDevice>
  void in_batches(Places places, OnHost on_host, OnDevice on_device);
  void find_digests(Places places, Digest* found);
  std::span<const std::byte> read_on_host(const Place& place);
  void write_on_host(const Write& write);
  // The batch indexes the writes.
  void write_on_device(const Batch& batch, std::span<const Write> writes);

  const TensorDict& model_;
  std::size_t window_size_ = 0;
  bool is_larger_than_cache_ = false;
  // The device that was last asked whether it computes, and its answer.
  Device asked_ = Device::cpu();
  bool computes_ = false;
  std::vector<std::byte> scratch_;
  SparseEncoder encoder_;
};

}  // namespace tensorcall::training
