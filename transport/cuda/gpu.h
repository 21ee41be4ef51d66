// The little that is needed of the CUDA driver, without its types, so that all else is the same code in a
// build without cuda.h. Thread-safe. What fails throws DeviceError, and so does everything in a forked child.
//
// Work goes to each GPU's primary context, which the CUDA runtime and PyTorch use too. Like those contexts,
// the GPUs belong to the process and are never destroyed.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include <tensorcall/error.h>

#include "core/device/device_parts.h"
#include "core/os/system.h"

namespace tensorcall::transport::cuda {

// A CUstream. Null is the default stream.
using Stream = void*;
// A CUevent.
using Event = void*;
using Uuid = std::array<std::uint8_t, 16>;

enum class Access : std::uint8_t { write, read };

// It may pass.
class OutOfMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

class Gpu;

// One allocation, made by this process or another. The memory lasts until no process has it any more.
class Block {
 public:
  virtual ~Block() = default;

  virtual std::size_t size() const noexcept = 0;
  // Where `user` finds it, and so does each GPU with peer access to that one. The first call with these
  // arguments maps it, which may wait for the GPU.
  virtual std::byte* address(Gpu& user, Access access) = 0;
  // For `import_block` in another process.
  virtual core::Descriptor export_file() = 0;
  // Lets go of an imported block's descriptor sooner than `address` would.
  virtual void open(Gpu& user) = 0;
};

class Gpu {
 public:
  // Rows of bytes, each a pitch after the last.
  struct Rows {
    std::byte* first;
    std::size_t pitch;
  };

  // These five create no context. All that follows does.
  virtual int index() const noexcept = 0;
  virtual const Uuid& uuid() const noexcept = 0;
  virtual std::size_t total_bytes() const noexcept = 0;
  // Whether anything in this process has created it.
  virtual bool has_context() const = 0;
  // Whether this one's kernels can reach the other's memory.
  virtual bool can_access(const Gpu& other) const = 0;

  // What no process has allocated.
  virtual std::size_t free_bytes() = 0;
  // Null if the GPU is out of memory. The size is rounded up.
  virtual std::shared_ptr<Block> allocate(std::size_t size) = 0;
  // Host memory for the copies of any GPU. Freeing it may wait for the whole device.
  virtual std::byte* allocate_pinned(std::size_t size) = 0;
  virtual void free_pinned(std::byte* memory) noexcept = 0;

  // Streams of the library's own, which wait for no others.
  virtual Stream downloads() = 0;
  virtual Stream uploads() = 0;
  // Whether work on the stream would go into a graph instead of running.
  virtual bool is_capturing(Stream stream) = 0;
  // No call here can spoil a graph that another stream is capturing. This does that for the calls of `work`.
  virtual void beside_captures(const std::function<void()>& work) = 0;

  // Either end of a copy may be in host memory.
  virtual void copy(std::byte* to, const std::byte* from, std::size_t size, Stream stream) = 0;
  virtual void copy_rows(Rows to, Rows from, std::size_t width, std::size_t count, Stream stream) = 0;
  // In any order. If there are several, both ends of each must be in this GPU's own memory.
  virtual void copy_all(std::span<const core::DeviceCopy> copies, Stream stream) = 0;
  // The first `copy_all` of many copies may wait for the GPU, unless this has come before with their number.
  virtual void prepare_for_copies(std::size_t count) = 0;
  // On `downloads` and on `uploads`.
  virtual void download(std::byte* to, const std::byte* from, std::size_t size) = 0;
  virtual void upload(std::byte* to, const std::byte* from, std::size_t size) = 0;

  // An event behind the work that is on the stream now. It goes back through `recycle`, passed or not.
  virtual Event record(Stream stream) = 0;
  virtual bool has_passed(Event event) = 0;
  virtual void make_wait(Stream stream, Event event) = 0;
  virtual void recycle(Event event) noexcept = 0;

  // These two block. The second waits for all streams, and returns false if one is capturing a graph.
  virtual void wait_for(Event event) = 0;
  virtual bool wait_until_idle() = 0;

 protected:
  ~Gpu() = default;
};

// Those that this process sees, by index; at least one. The first call loads the driver.
std::span<Gpu* const> gpus();
Gpu& gpu_at(int index);

// The bytes that this library has copied between the host and any GPU. Relaxed: they are only sampled.
struct HostCopies {
  std::atomic<std::uint64_t> uploaded{0};
  std::atomic<std::uint64_t> downloaded{0};
};
HostCopies& host_copies() noexcept;

// Once set, new blocks are such that a network card can register them, where the GPU supports that.
std::atomic<bool>& wants_rdma_blocks() noexcept;

// Makes no call to the driver. Null in a build without CUDA.
std::shared_ptr<Block> import_block(core::Descriptor file, std::size_t size);

}  // namespace tensorcall::transport::cuda
