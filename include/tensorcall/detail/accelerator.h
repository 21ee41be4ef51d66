// How a ModelSync reaches tensors that are not in host memory. The Python package does that with PyTorch's
// operations. One thread at a time, unless a method says otherwise.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <tensorcall/detail/export.h>
#include <tensorcall/tensor.h>

namespace tensorcall::detail {

class TENSORCALL_API Accelerator {
 public:
  // Part of a model's tensor, and the byte of the window at which its row-major elements lie.
  struct Run {
    std::size_t tensor;
    Shape start;
    Shape extent;
    std::size_t at;
    // On the device. Empty unless they lie there in one piece.
    std::span<std::byte> elements{};
  };
  // Runs on one device, in the order of the window. The bytes between them count as zeros.
  struct Batch {
    std::vector<Run> runs;
    std::size_t size = 0;
  };
  // The bytes of the window that differ, in ascending order, and the bits in which they do.
  struct Flips {
    std::vector<std::int64_t> positions;
    std::vector<std::uint8_t> bits;
  };

  virtual ~Accelerator() = default;

  // Host memory for the calls that follow.
  virtual std::span<std::byte> window(std::size_t size) = 0;
  virtual void read(const Batch& batch) = 0;
  virtual void write(const Batch& batch) = 0;

  // Whether the device of that tensor can do the rest.
  virtual bool computes(std::size_t tensor) = 0;
  // Two for each stripe of `keys.size() - 1` words: its dot products with the first and the last of the keys.
  virtual std::vector<std::int64_t> sum(const Batch& batch, std::span<const std::int32_t> keys) = 0;
  // With the window. Nothing if more than `most` bytes differ.
  virtual std::optional<Flips> compare(const Batch& batch, std::size_t most) = 0;
  virtual void flip(const Batch& batch, const Flips& flips) = 0;

  // Any number of threads may call the rest.

  // Waits for the work that this thread has queued on the device of that tensor.
  virtual void synchronize(std::size_t tensor) = 0;
  // Where a buffer for that tensor should lie: on its GPU if an agent can allocate there, or else on the CPU.
  virtual Device buffer_device(std::size_t tensor) = 0;
  // As `read` and `write`, with the bytes of `buffer` for a window. They return when the device has finished.
  virtual void pack(const Batch& batch, const Tensor& buffer) = 0;
  virtual void unpack(const Batch& batch, const Tensor& buffer) = 0;
};

}  // namespace tensorcall::detail
