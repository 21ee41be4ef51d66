// The device buffers of a received frame. The connection fills it, and then whichever thread decodes the
// frame lands it. That thread does the mapping too, which may be slow.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include <tensorcall/transport.h>

#include "core/device/device_parts.h"
#include "transport/cuda/memory/fence.h"
#include "transport/cuda/protocol/route.h"

namespace tensorcall::transport::cuda {

class PendingTensors final : public core::Arriving {
 public:
  // Bytes that lie in the sender's block for as long as `loan` lives.
  struct Lent {
    Entry entry;
    Gpu* target;
    bool is_on_target;
    std::shared_ptr<Block> block;
    std::shared_ptr<const void> loan;
  };

  explicit PendingTensors(std::shared_ptr<const PeerConfig> config) : config_(std::move(config)) {}

  void add_lent(Lent buffer) { lent_.push_back(std::move(buffer)); }
  // A buffer whose bytes came with the message, and are in ordinary host memory.
  void add_inline(const Entry& entry, const Route& route, Buffer bytes) {
    inline_.push_back({entry.index, route.target, std::move(bytes)});
  }
  // A buffer whose bytes come through `fill` and `copy_slice`.
  void add_streamed(const Entry& entry, const Route& route);
  std::uint64_t streamed_bytes() const noexcept { return streamed_bytes_; }
  // After the last of those. Returns false if the pool must grow, which may wait for the GPU. Then call
  // `allocate_slowly`, on any thread.
  bool allocate_at_once(const Intake& intake);
  void allocate_slowly();
  // Any GPU that they are uploaded to, or null.
  Gpu* upload_target() const noexcept { return upload_target_; }

  // `offset` counts the bytes of all streamed buffers. The uploads keep `bytes` and `token` until they are
  // done.
  void fill(std::uint64_t offset, const Buffer& bytes, std::shared_ptr<const void> token);
  // For a connection that writes them itself: where those bytes belong, if that is in one buffer on a GPU.
  // Otherwise the result is empty.
  Buffer place_of(std::uint64_t offset, std::size_t size) const;
  // As `fill`, for bytes in the sender's window, unless the arrival has failed. It waits for the GPU, so it
  // is for another thread, and may overlap with other calls. Returns the error, if there is one.
  std::exception_ptr copy_slice(std::uint64_t offset, const Lent& slice) const noexcept;
  // After the last of those.
  void seal();

  // Makes `land` throw the first such error. The rest of the bytes are ignored.
  void fail(std::exception_ptr error) noexcept;
  bool has_failed() const noexcept { return error_ != nullptr; }

  void land(Frame& frame) override;

 private:
  struct Streamed {
    std::uint32_t index;
    std::uint64_t offset;
    std::size_t size;
    // Null is the CPU.
    Gpu* target;
    // It has one of these.
    std::shared_ptr<const Range> range;
    Buffer on_host;
  };

  struct Inline {
    std::uint32_t index;
    // Null is the CPU.
    Gpu* target;
    Buffer bytes;
  };

  class Landed;

  template <class Work>
  void unless_failed(Work work);
  template <class Visit>
  void for_each_stretch(std::uint64_t offset, std::span<const std::byte> bytes, Visit visit) const;
  std::vector<Pool::Wanted> wanted() const;
  void occupy(std::vector<std::shared_ptr<Range>> ranges);
  void land_lent(CurrentStreams& streams, Landed& landed) const;
  void land_inline(CurrentStreams& streams, Landed& landed) const;
  void land_streamed(CurrentStreams& streams, Landed& landed) const;

  const std::shared_ptr<const PeerConfig> config_;
  std::vector<Lent> lent_;
  std::vector<Inline> inline_;
  Fence uploaded_;
  std::vector<Streamed> streamed_;
  std::uint64_t streamed_bytes_ = 0;
  Gpu* upload_target_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace tensorcall::transport::cuda
