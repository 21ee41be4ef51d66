#include "transport/cuda/protocol/staged.h"

#include <algorithm>

#include "transport/cuda/memory/memory.h"
#include "transport/parts.h"

namespace tensorcall::transport::cuda {
namespace {

using core::Staging;

// The storage of the copies that were made for reuse. Thread-safe once it is made.
struct Snapshot final : detail::Storage {
  Fence written;
  bool is_spilled = false;
};

const Buffer& first_on_device(const Frame& frame) noexcept {
  return std::find_if(frame.parts.begin(), frame.parts.end(), core::is_on_device)->buffer;
}

Memory* memory_of(const Buffer& buffer) noexcept {
  return dynamic_cast<Memory*>(buffer.is_shared() ? buffer.storage()->shared() : buffer.storage());
}

bool is_lendable(const Buffer& buffer) noexcept {
  const Memory* memory = memory_of(buffer);
  return memory != nullptr && memory->lendable() != nullptr;
}

// The buffer where it lies now. Its stream is made to wait for a snapshot, which may be from any other.
Item in_place(const Buffer& buffer, CurrentStreams& streams) {
  Gpu& gpu = gpu_at(buffer.device().index);
  Stream stream = streams.on(gpu);
  const auto* snapshot = dynamic_cast<const Snapshot*>(buffer.storage());
  if (snapshot != nullptr) snapshot->written.precede(gpu, stream);
  const auto* ungathered = dynamic_cast<const core::Ungathered*>(buffer.storage());
  const Memory* memory = memory_of(buffer);
  return {.gpu = &gpu,
          .data = buffer.data(),
          .size = buffer.size(),
          .owner = memory != nullptr ? memory->lease() : std::make_shared<const Buffer>(buffer),
          .is_borrowed = snapshot == nullptr,
          .is_spilled = snapshot != nullptr && snapshot->is_spilled,
          .view = ungathered != nullptr ? &*ungathered->tensor : nullptr};
}

// Returns whether the part is given or shared, so that it needs no copy.
bool hand_over(const Frame::Part& part, Item& item) {
  Memory* memory = memory_of(part.buffer);
  if (memory == nullptr || memory->lendable() == nullptr) return false;
  const bool given = is_gift({&part, 1}) && part.buffer.storage()->take_offer();
  if (!given && !part.buffer.is_shared()) return false;
  if (!given) memory->mark_shared();
  item.range = memory->lendable();
  item.grant = given ? Item::Grant::gift : Item::Grant::share;
  item.is_borrowed = false;
  return true;
}

// What is shared stays so. A gift is copied, since more than one receiver may get it.
void take_snapshot(Frame& frame, Pool& pool, const FindStream& find_stream) {
  CurrentStreams streams(find_stream);
  std::vector<Buffer*> buffers;
  std::vector<Item> items;
  items.reserve(frame.parts.size());
  std::vector<Item*> all;
  for (Frame::Part& part : frame.parts) {
    if (!core::is_on_device(part) || (part.buffer.is_shared() && is_lendable(part.buffer))) continue;
    buffers.push_back(&part.buffer);
    all.push_back(&items.emplace_back(in_place(part.buffer, streams)));
  }
  // Not the snapshot's fence, which would keep the originals for as long as it lives.
  Fence read;
  Copier(pool, Purpose::holding, std::bind_front(&CurrentStreams::on, &streams), read).copy(all);

  const auto snapshot = detail::make_ref<Snapshot>();
  snapshot->mark_stable();
  for (const Item& item : items) {
    snapshot->written.cover(*item.gpu, streams.on(*item.gpu));
    snapshot->written.keep(item.owner);
    snapshot->is_spilled = item.is_spilled;
  }
  snapshot->written.record();
  for (std::size_t i = 0; i != items.size(); ++i)
    *buffers[i] = Buffer(items[i].data, items[i].size, snapshot, buffers[i]->device());
}

}  // namespace

Staged& Staged::in(const Frame& frame) noexcept {
  return static_cast<Staged&>(*first_on_device(frame).storage());
}

Staged::Staged(const Frame& frame, Staging staging, std::shared_ptr<Pool> pool, const FindStream& find_stream)
    : pool_(std::move(pool)) {
  CurrentStreams streams(find_stream);
  items_.reserve(frame.parts.size());
  std::vector<Item*> not_handed_over;
  for (const Frame::Part& part : frame.parts) {
    if (!core::is_on_device(part)) continue;
    Item& item = items_.emplace_back(in_place(part.buffer, streams));
    if (!hand_over(part, item)) not_handed_over.push_back(&item);
  }
  streams_.assign(streams.found().begin(), streams.found().end());

  std::vector<Item*> must_copy;
  std::size_t may_stay = 0;
  for (Item* item : not_handed_over) {
    if (item->view != nullptr || (item->is_borrowed && staging == Staging::at_once)) {
      must_copy.push_back(item);
    } else {
      may_stay += item->size;
    }
  }
  Copier copier = begin_copies();
  is_inline_ = streams_.size() == 1 && not_handed_over.size() == items_.size() &&
               copier.copy_if_small(not_handed_over);
  // A message that fits the window is quicker in one piece.
  if (!is_inline_ && (may_stay > window_bytes(*lane().first) || !copier.copy_on_gpu(not_handed_over)))
    copier.copy(must_copy);
  written_->record();
  open_window();
}

bool Staged::detach() {
  std::vector<Item*> borrowed;
  for (Item& item : items_) {
    if (item.is_borrowed) borrowed.push_back(&item);
  }
  if (borrowed.empty() || !error_.empty()) return false;
  try {
    begin_copies().copy(borrowed);
    written_->record();
  } catch (const DeviceError& error) {
    error_ = error.what();
    written_.reset();
  }
  return true;
}

Copier Staged::begin_copies() {
  written_ = std::make_unique<Fence>();
  for (const auto& [gpu, stream] : streams_) written_->cover(*gpu, stream);
  // Whatever becomes of the frame, the memory outlasts the work that writes it.
  for (const Item& item : items_) {
    if (!item.is_borrowed) written_->keep(item.owner);
  }
  const auto stream_of = [this](Gpu& gpu) {
    return std::find_if(streams_.begin(), streams_.end(), [&](auto each) { return each.first == &gpu; })
        ->second;
  };
  return {*pool_, Purpose::staging, stream_of, *written_};
}

// Here and not on the connection, which must not wait for a GPU. A receiver maps it for one GPU's items only.
void Staged::open_window() {
  std::size_t size = 0;
  for (const Item& item : items_) size += item.range == nullptr ? item.size : 0;
  if (size == 0 && !is_inline_) return;
  for (const auto& [gpu, stream] : streams_) gpu->prepare_for_copies(is_inline_ ? 0 : items_.size());
  if (streams_.size() != 1) return;
  Gpu& gpu = *lane().first;
  const Pool::Wanted wanted{&gpu, is_inline_ ? 0 : window_bytes(gpu)};
  if (const auto ranges = pool_->allocate_if_room(Purpose::staging, {&wanted, 1})) {
    const std::shared_ptr<Range>& range = ranges->front();
    window_ = {.gpu = &gpu, .data = range->data(), .size = wanted.size, .owner = range, .range = range.get()};
  }
}

void stage(Frame& frame, Staging staging, const std::shared_ptr<Pool>& pool, const FindStream& find_stream) {
  if (staging == Staging::for_reuse) return take_snapshot(frame, *pool, find_stream);
  if (auto* earlier = dynamic_cast<Staged*>(first_on_device(frame).storage())) {
    if (staging == Staging::at_once) earlier->detach();
    return;
  }
  const auto staged = detail::make_ref<Staged>(frame, staging, pool, find_stream);
  for (Frame::Part& part : frame.parts) {
    if (core::is_on_device(part))
      part.buffer = Buffer(nullptr, part.buffer.size(), staged, part.buffer.device());
  }
}

}  // namespace tensorcall::transport::cuda
