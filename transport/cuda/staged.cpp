#include "transport/cuda/staged.h"

#include "core/device_parts.h"
#include "transport/cuda/gather.h"
#include "transport/cuda/memory.h"
#include "transport/parts.h"

namespace tensorcall::transport::cuda {
namespace {

using Grant = Staged::Grant;

Memory* memory_of(const Buffer& buffer) noexcept {
  return dynamic_cast<Memory*>(buffer.is_shared() ? buffer.storage()->shared() : buffer.storage());
}

// Has no range if the buffer must be copied.
Staged::Item lend(const Frame::Part& part) {
  const Buffer& buffer = part.buffer;
  Memory* memory = memory_of(buffer);
  if (memory == nullptr || memory->lendable() == nullptr) return {.size = buffer.size()};
  const bool given = is_gift({&part, 1}) && buffer.storage()->take_offer();
  if (!given && !buffer.is_shared()) return {.size = buffer.size()};
  if (!given) memory->mark_shared();
  return {{memory->lease(), memory->lendable()},
          buffer.data(),
          buffer.size(),
          given ? Grant::gift : Grant::share};
}

void copy(const Buffer& source, const Staged::Item& item, Stream stream, Fence& written) {
  const auto* view = dynamic_cast<const core::Ungathered*>(source.storage());
  const Buffer& original = view != nullptr ? view->tensor->buffer : source;
  const Memory* memory = memory_of(original);
  written.keep(memory != nullptr ? memory->lease() : std::make_shared<const Buffer>(original));
  written.keep(item.range);
  if (view != nullptr) {
    gather(*view->tensor, item.data, item.gpu(), stream);
  } else if (item.size != 0) {
    item.gpu().copy(item.data, source.data(), item.size, stream);
  }
}

}  // namespace

Staged& Staged::in(const Frame& frame) noexcept {
  return static_cast<Staged&>(
      *std::find_if(frame.parts.begin(), frame.parts.end(), core::is_on_device)->buffer.storage());
}

void stage(Frame& frame, Pool& pool, const FindStream& find_stream) {
  const auto staged = detail::make_ref<Staged>();
  CurrentStreams streams(find_stream);
  std::vector<Pool::Wanted> wanted;
  for (const Frame::Part& part : frame.parts) {
    if (!core::is_on_device(part)) continue;
    Gpu& gpu = gpu_at(part.buffer.device().index);
    staged->written.cover(gpu, streams.on(gpu));
    if (staged->items.empty()) staged->lane = {&gpu, streams.on(gpu)};
    if (!staged->items.emplace_back(lend(part)).range) wanted.push_back({&gpu, part.buffer.size()});
  }

  auto ranges = pool.allocate(Purpose::staging, wanted);
  auto range = ranges.begin();
  auto item = staged->items.begin();
  for (Frame::Part& part : frame.parts) {
    if (!core::is_on_device(part)) continue;
    if (!item->range) {
      item->range = std::move(*range++);
      item->data = item->range->data();
      copy(part.buffer, *item, streams.on(item->gpu()), staged->written);
    }
    part.buffer = Buffer(item->data, item->size, staged, part.buffer.device());
    ++item;
  }
  staged->written.record();
}

}  // namespace tensorcall::transport::cuda
