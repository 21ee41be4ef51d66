// The device buffers of a received frame. The connection fills it, and then whichever thread decodes the
// frame lands it. That thread does the mapping too, which may be slow.
#pragma once

#include <exception>
#include <memory>
#include <vector>

#include <tensorcall/transport.h>

#include "core/device_parts.h"
#include "transport/cuda/fence.h"
#include "transport/cuda/route.h"

namespace tensorcall::transport::cuda {

class Arrival final : public core::Arriving {
 public:
  explicit Arrival(std::shared_ptr<const Pairing> pairing) : pairing_(std::move(pairing)) {}

  // A buffer that lies in the sender's block for as long as `loan` lives.
  void add_lent(const Entry& entry, const Route& route, std::shared_ptr<Block> block,
                std::shared_ptr<const void> loan);
  // A buffer whose bytes come through `fill`.
  void add_streamed(const Entry& entry, const Route& route);
  std::uint64_t streamed_bytes() const noexcept { return streamed_bytes_; }
  // After the last of those. Returns false if the pool must grow, which may wait for the GPU. Then call
  // `allocate_slowly`, on any thread.
  bool allocate_at_once(const Intake& intake);
  void allocate_slowly();
  // Any GPU that they go to, or null.
  Gpu* upload_target() const noexcept { return upload_target_; }

  // `offset` counts the bytes of all streamed buffers. The uploads keep `bytes` and `token` until they are
  // done.
  void fill(std::uint64_t offset, const Buffer& bytes, std::shared_ptr<const void> token);
  // After the last of those.
  void seal();

  // Makes `land` throw the first such error. The rest of the bytes are ignored.
  void fail(std::exception_ptr error) noexcept;

  void land(Frame& frame) override;

 private:
  struct Lent {
    Entry entry;
    Gpu* target;
    bool in_place;
    std::shared_ptr<Block> block;
    std::shared_ptr<const void> loan;
  };

  struct Streamed {
    std::uint32_t index;
    std::uint64_t offset;
    std::size_t size;
    // Null if it stays in `on_host`.
    Gpu* target;
    std::shared_ptr<const Range> range;
    Buffer on_host;
  };

  using Landed = std::vector<std::pair<std::uint32_t, Buffer>>;

  template <class Work>
  void unless_failed(Work work);
  std::vector<Pool::Wanted> wanted() const;
  void occupy(std::vector<std::shared_ptr<Range>> ranges);
  void land_lent(CurrentStreams& streams, Landed& landed) const;
  void land_streamed(CurrentStreams& streams, Landed& landed) const;

  const std::shared_ptr<const Pairing> pairing_;
  std::vector<Lent> lent_;
  Fence uploaded_;
  std::vector<Streamed> streamed_;
  std::uint64_t streamed_bytes_ = 0;
  Gpu* upload_target_ = nullptr;
  std::exception_ptr error_;
};

}  // namespace tensorcall::transport::cuda
