#include "transport/cuda/arrival.h"

#include <algorithm>
#include <cstring>

#include "transport/cuda/memory.h"

namespace tensorcall::transport::cuda {

void Arrival::add_lent(const Entry& entry, const Route& route, std::shared_ptr<Block> block,
                       std::shared_ptr<const void> loan) {
  lent_.push_back({entry, route.target, route.reach == Reach::same_gpu, std::move(block), std::move(loan)});
}

void Arrival::add_streamed(const Entry& entry, const Route& route) {
  streamed_.push_back({entry.index, streamed_bytes_, entry.size, route.target});
  streamed_bytes_ += entry.size;
}

// A GPU's failure is this frame's alone, and the connection goes on.
template <class Work>
void Arrival::unless_failed(Work work) {
  try {
    if (!error_) work();
  } catch (const DeviceError& error) {
    fail(std::make_exception_ptr(DeviceError(std::string("on the receiver, ") + error.what())));
  }
}

bool Arrival::allocate_at_once(const Intake& intake) {
  for (Streamed& buffer : streamed_) {
    if (buffer.target == nullptr) buffer.on_host = intake.allocate(buffer.size, Device::cpu());
  }
  auto ranges = pairing_->pool->reuse(Purpose::arrival, wanted());
  if (ranges) unless_failed([&] { occupy(std::move(*ranges)); });
  return ranges.has_value();
}

void Arrival::allocate_slowly() {
  unless_failed([&] { occupy(pairing_->pool->allocate(Purpose::arrival, wanted())); });
}

std::vector<Pool::Wanted> Arrival::wanted() const {
  std::vector<Pool::Wanted> on_gpus;
  for (const Streamed& buffer : streamed_) {
    if (buffer.target != nullptr) on_gpus.push_back({buffer.target, buffer.size});
  }
  return on_gpus;
}

void Arrival::occupy(std::vector<std::shared_ptr<Range>> ranges) {
  auto range = ranges.begin();
  for (Streamed& buffer : streamed_) {
    if (buffer.target == nullptr) continue;
    upload_target_ = buffer.target;
    buffer.range = std::move(*range++);
    uploaded_.cover(*buffer.target, buffer.target->uploads());
    uploaded_.keep(buffer.range);
  }
}

void Arrival::fill(std::uint64_t offset, const Buffer& bytes, std::shared_ptr<const void> token) {
  expect(offset <= streamed_bytes_ && bytes.size() <= streamed_bytes_ - offset);
  unless_failed([&] {
    Fence read;
    read.keep(std::make_shared<const Buffer>(bytes));
    read.keep(std::move(token));
    auto buffer = std::partition_point(streamed_.begin(), streamed_.end(), [&](const Streamed& each) {
      return each.offset + each.size <= offset;
    });
    for (std::span<const std::byte> rest = bytes.bytes(); !rest.empty(); ++buffer) {
      const std::size_t start = offset - buffer->offset;
      const std::size_t size = std::min(rest.size(), buffer->size - start);
      if (size == 0) continue;
      if (buffer->target == nullptr) {
        std::memcpy(buffer->on_host.data() + start, rest.data(), size);
      } else {
        read.cover(*buffer->target, buffer->target->uploads());
        buffer->target->upload(buffer->range->data() + start, rest.data(), size);
      }
      rest = rest.subspan(size);
      offset += size;
    }
  });
}

void Arrival::seal() {
  unless_failed([&] { uploaded_.record(); });
}

void Arrival::fail(std::exception_ptr error) noexcept {
  if (!error_) error_ = std::move(error);
}

// All or nothing, so that it can be tried again.
void Arrival::land(Frame& frame) {
  if (error_) std::rethrow_exception(error_);
  CurrentStreams streams(pairing_->find_stream);
  Landed landed;
  land_lent(streams, landed);
  land_streamed(streams, landed);
  for (auto& [index, buffer] : landed) frame.parts[index].buffer = std::move(buffer);
}

// The sender's event had passed before the frame left, so there is nothing to wait for.
void Arrival::land_lent(CurrentStreams& streams, Landed& landed) const {
  std::vector<Pool::Wanted> wanted;
  for (const Lent& buffer : lent_) {
    if (!buffer.in_place) wanted.push_back({buffer.target, buffer.entry.size});
  }
  auto ranges = pairing_->pool->allocate(Purpose::arrival, wanted);
  auto range = ranges.begin();
  Fence copied;
  for (const auto& [entry, target, in_place, block, loan] : lent_) {
    const Access access = entry.path == CudaPath::shared ? Access::read : Access::write;
    std::byte* data = block->address(*target, access) + entry.offset;
    Stream stream = streams.on(*target);
    if (in_place) {
      landed.emplace_back(entry.index, Memory::buffer(data, entry.size, {loan, *target, stream, access}));
      continue;
    }
    const std::shared_ptr<const Range> own = std::move(*range++);
    landed.emplace_back(entry.index, Memory::buffer(own->data(), entry.size, {own, *target, stream}));
    copied.cover(*target, stream);
    copied.keep(loan);
    if (entry.size != 0) target->copy(own->data(), data, entry.size, stream);
  }
}

void Arrival::land_streamed(CurrentStreams& streams, Landed& landed) const {
  const Gpu* waiting = nullptr;
  for (const auto& [index, offset, size, target, range, on_host] : streamed_) {
    if (target == nullptr) {
      landed.emplace_back(index, on_host);
      continue;
    }
    Stream stream = streams.on(*target);
    if (std::exchange(waiting, target) != target) uploaded_.precede(*target, stream);
    landed.emplace_back(index, Memory::buffer(range->data(), size, {range, *target, stream}));
  }
}

}  // namespace tensorcall::transport::cuda
