#include "transport/cuda/protocol/pending_tensors.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "transport/cuda/memory/direct_buffer.h"
#include "transport/cuda/memory/memory.h"

namespace tensorcall::transport::cuda {
namespace {

class Transit final : public core::InTransit {
 public:
  // The host's bytes, and where they were uploaded to.
  struct Twin {
    Buffer on_host;
    const std::byte* on_gpu;
  };

  // `memory` keeps the bytes, and perhaps others.
  Transit(Buffer memory, Gpu& target, bool is_on_target, Twin twin = {}) noexcept
      : memory_(std::move(memory)), target_(target), is_on_target_(is_on_target), twin_(std::move(twin)) {}

  Device destination() const noexcept override { return Device::cuda(target_.index()); }
  bool is_at_destination() const noexcept override { return is_on_target_; }
  const std::byte* twin_on_host(const std::byte* data) const noexcept override {
    return twin_.on_gpu != nullptr ? twin_.on_host.data() + (data - twin_.on_gpu) : nullptr;
  }
  void use_on(void* stream) override {
    if (!memory_.device().is_cpu()) static_cast<Memory*>(memory_.storage())->use_on(stream);
  }
  void beside_captures(const std::function<void()>& copy) const override { target_.beside_captures(copy); }

 private:
  const Buffer memory_;
  Gpu& target_;
  const bool is_on_target_;
  const Twin twin_;
};

std::exception_ptr on_the_receiver(const std::exception& error) {
  return std::make_exception_ptr(DeviceError(std::string("on the receiver, ") + error.what()));
}

}  // namespace

// The buffers of a frame, by their index. A receiver that copies them out drops them all together, so those
// on one GPU share their Memory, and the event that ends it.
class PendingTensors::Landed {
 public:
  explicit Landed(bool copies_out) noexcept : copies_out_(copies_out) {}

  void add(std::uint32_t index, Buffer buffer) { buffers_.emplace_back(index, std::move(buffer)); }

  // These two are for a buffer that was neither given nor shared.
  void add_copy(std::uint32_t index, std::span<std::byte> bytes, Memory::Tenancy tenancy, bool is_on_target,
                Transit::Twin twin = {}) {
    if (!copies_out_) return add(index, Memory::buffer(bytes.data(), bytes.size(), std::move(tenancy)));
    Gpu& gpu = tenancy.gpu;
    auto& [leases, memory] = shared_[&gpu];
    if (!leases) {
      leases = std::make_shared<Leases>();
      memory = Memory::buffer(nullptr, 0, {leases, gpu, tenancy.stream});
    }
    leases->push_back(std::move(tenancy.lease));
    add(index, {bytes.data(), bytes.size(),
                detail::make_ref<Transit>(memory, gpu, is_on_target, std::move(twin)), memory.device()});
  }
  void add_copy_on_host(std::uint32_t index, const Buffer& bytes, Gpu* target) {
    if (!copies_out_ || target == nullptr) return add(index, bytes);
    add(index,
        {bytes.data(), bytes.size(), detail::make_ref<Transit>(bytes, *target, false), bytes.device()});
  }

  void move_to(Frame& frame) noexcept {
    for (auto& [index, buffer] : buffers_) frame.parts[index].buffer = std::move(buffer);
  }

 private:
  using Leases = std::vector<std::shared_ptr<const void>>;

  const bool copies_out_;
  std::vector<std::pair<std::uint32_t, Buffer>> buffers_;
  std::map<Gpu*, std::pair<std::shared_ptr<Leases>, Buffer>> shared_;
};

void PendingTensors::add_streamed(const Entry& entry, const Route& route) {
  streamed_.push_back({entry.index, streamed_bytes_, entry.size, route.target});
  streamed_bytes_ += entry.size;
}

// A GPU's failure is this frame's alone, and the connection goes on.
template <class Work>
void PendingTensors::unless_failed(Work work) {
  try {
    if (!error_) work();
  } catch (const DeviceError& error) {
    fail(on_the_receiver(error));
  }
}

// Calls `visit(buffer, to, from, size)` for each buffer that the bytes at `offset` reach into.
template <class Visit>
void PendingTensors::for_each_stretch(std::uint64_t offset, std::span<const std::byte> bytes,
                                      Visit visit) const {
  auto buffer = std::partition_point(streamed_.begin(), streamed_.end(),
                                     [&](const Streamed& each) { return each.offset + each.size <= offset; });
  for (; !bytes.empty(); ++buffer) {
    const std::size_t start = offset - buffer->offset;
    const std::size_t size = std::min(bytes.size(), buffer->size - start);
    if (size == 0) continue;
    visit(*buffer, (buffer->range ? buffer->range->data() : buffer->on_host.data()) + start, bytes.data(),
          size);
    bytes = bytes.subspan(size);
    offset += size;
  }
}

bool PendingTensors::allocate_at_once(const Intake& intake) {
  for (Streamed& buffer : streamed_) {
    if (buffer.target == nullptr) buffer.on_host = intake.allocate(buffer.size, Device::cpu());
  }
  auto ranges = config_->pool->reuse(Purpose::holding, wanted());
  if (ranges) unless_failed([&] { occupy(std::move(*ranges)); });
  return ranges.has_value();
}

void PendingTensors::allocate_slowly() {
  unless_failed([&] {
    if (!config_->copies_out) return occupy(config_->pool->allocate(Purpose::holding, wanted()));
    if (auto ranges = config_->pool->allocate_if_room(Purpose::holding, wanted()))
      return occupy(std::move(*ranges));
    try {
      for (Streamed& buffer : streamed_) buffer.on_host = Buffer::allocate(buffer.size);
    } catch (const std::exception&) {
      throw DeviceError("neither the GPU nor the host has memory for the message's CUDA tensors");
    }
  });
}

std::vector<Pool::Wanted> PendingTensors::wanted() const {
  std::vector<Pool::Wanted> on_gpus;
  for (const Streamed& buffer : streamed_) {
    if (buffer.target != nullptr) on_gpus.push_back({buffer.target, buffer.size});
  }
  return on_gpus;
}

void PendingTensors::occupy(std::vector<std::shared_ptr<Range>> ranges) {
  auto range = ranges.begin();
  for (Streamed& buffer : streamed_) {
    if (buffer.target == nullptr) continue;
    upload_target_ = buffer.target;
    buffer.range = std::move(*range++);
    uploaded_.cover(*buffer.target, buffer.target->uploads());
    uploaded_.keep(buffer.range);
  }
}

void PendingTensors::fill(std::uint64_t offset, const Buffer& bytes, std::shared_ptr<const void> token) {
  unless_failed([&] {
    Fence read;
    read.keep(std::make_shared<const Buffer>(bytes));
    read.keep(std::move(token));
    for_each_stretch(offset, bytes.bytes(),
                     [&](const Streamed& buffer, std::byte* to, const std::byte* from, std::size_t size) {
                       if (buffer.range) {
                         read.cover(*buffer.target, buffer.target->uploads());
                         buffer.target->upload(to, from, size);
                       } else {
                         std::memcpy(to, from, size);
                       }
                     });
  });
}

Buffer PendingTensors::place_of(std::uint64_t offset, std::size_t size) const {
  const auto buffer = std::partition_point(streamed_.begin(), streamed_.end(), [&](const Streamed& each) {
    return each.offset + each.size <= offset;
  });
  if (error_ || buffer == streamed_.end() || !buffer->range) return {};
  const std::size_t start = offset - buffer->offset;
  if (size > buffer->size - start) return {};
  return direct_buffer(*buffer->target, buffer->range->data() + start, size, buffer->range);
}

std::exception_ptr PendingTensors::copy_slice(std::uint64_t offset, const Lent& slice) const noexcept {
  Gpu& gpu = *slice.target;
  try {
    const std::byte* data = slice.block->address(gpu, Access::write) + slice.entry.offset;
    Fence copied;
    copied.cover(gpu, gpu.uploads());
    copied.keep(slice.loan);
    std::vector<core::DeviceCopy> within_gpu;
    for_each_stretch(offset, {data, slice.entry.size},
                     [&](const Streamed& buffer, std::byte* to, const std::byte* from, std::size_t size) {
                       buffer.range&& buffer.target == &gpu&& slice.is_on_target
                           ? within_gpu.push_back({to, from, size})
                           : gpu.copy(to, from, size, gpu.uploads());
                     });
    gpu.copy_all(within_gpu, gpu.uploads());
    copied.record();
    copied.wait();
    return nullptr;
  } catch (const std::exception& error) {
    return on_the_receiver(error);
  }
}

void PendingTensors::seal() {
  unless_failed([&] { uploaded_.record(); });
}

void PendingTensors::fail(std::exception_ptr error) noexcept {
  if (!error_) error_ = std::move(error);
}

// All or nothing, so that it can be tried again.
void PendingTensors::land(Frame& frame) {
  if (error_) std::rethrow_exception(error_);
  CurrentStreams streams(config_->find_stream);
  Landed landed(config_->copies_out);
  land_lent(streams, landed);
  land_inline(streams, landed);
  land_streamed(streams, landed);
  landed.move_to(frame);
}

// The sender's event had passed before the frame left, so there is nothing to wait for.
void PendingTensors::land_lent(CurrentStreams& streams, Landed& landed) const {
  // A receiver that copies it anyway can do so from another GPU.
  const auto stays = [&](const Lent& buffer) { return buffer.is_on_target || config_->copies_out; };
  std::vector<Pool::Wanted> wanted;
  for (const Lent& buffer : lent_) {
    if (!stays(buffer)) wanted.push_back({buffer.target, buffer.entry.size});
  }
  auto ranges = config_->pool->allocate(Purpose::holding, wanted);
  auto range = ranges.begin();
  Fence copied;
  for (const Lent& buffer : lent_) {
    const Entry& entry = buffer.entry;
    Gpu& target = *buffer.target;
    const Access access = entry.path == CudaPath::shared ? Access::read : Access::write;
    std::byte* data = buffer.block->address(target, access) + entry.offset;
    Stream stream = streams.on(target);
    if (stays(buffer)) {
      const Memory::Tenancy tenancy{buffer.loan, target, stream, access};
      entry.path == CudaPath::given || entry.path == CudaPath::shared
          ? landed.add(entry.index, Memory::buffer(data, entry.size, tenancy))
          : landed.add_copy(entry.index, {data, entry.size}, tenancy, buffer.is_on_target);
      continue;
    }
    const std::shared_ptr<const Range> own = std::move(*range++);
    landed.add(entry.index, Memory::buffer(own->data(), entry.size, {own, target, stream}));
    copied.cover(target, stream);
    copied.keep(buffer.loan);
    if (entry.size != 0) target.copy(own->data(), data, entry.size, stream);
  }
}

// The driver has read ordinary memory by the time that it returns. A receiver that copies a buffer out takes
// the host's bytes again where it can, but all else that handles a received tensor expects it on its GPU.
void PendingTensors::land_inline(CurrentStreams& streams, Landed& landed) const {
  for (const auto& [index, target, bytes] : inline_) {
    std::shared_ptr<const Range> range;
    if (const Pool::Wanted wanted{target, bytes.size()}; target != nullptr && !config_->copies_out) {
      range = config_->pool->allocate(Purpose::holding, {&wanted, 1}).front();
    } else if (target != nullptr) {
      if (const auto room = config_->pool->allocate_if_room(Purpose::holding, {&wanted, 1}))
        range = room->front();
    }
    if (!range) {
      landed.add_copy_on_host(index, bytes, target);
      continue;
    }
    Stream stream = streams.on(*target);
    landed.add_copy(index, {range->data(), bytes.size()}, {range, *target, stream}, true,
                    {bytes, range->data()});
    if (bytes.size() != 0) target->copy(range->data(), bytes.data(), bytes.size(), stream);
    host_copies().uploaded.fetch_add(bytes.size(), std::memory_order_relaxed);
  }
}

void PendingTensors::land_streamed(CurrentStreams& streams, Landed& landed) const {
  const Gpu* waiting = nullptr;
  for (const auto& [index, offset, size, target, range, on_host] : streamed_) {
    if (!range) {
      landed.add_copy_on_host(index, on_host, target);
      continue;
    }
    Stream stream = streams.on(*target);
    if (std::exchange(waiting, target) != target) uploaded_.precede(*target, stream);
    landed.add_copy(index, {range->data(), size}, {range, *target, stream}, true);
  }
}

}  // namespace tensorcall::transport::cuda
