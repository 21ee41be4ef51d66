#include "transport/cuda/downloader.h"

#include <algorithm>

#include <libdeflate.h>

namespace tensorcall::transport::cuda {
namespace {

constexpr std::size_t kChunksUnderWay = 4;

}  // namespace

void Downloader::add(std::uint64_t message, std::deque<Staged::Item> items, std::function<void()> on_sent) {
  std::erase_if(items, [](const Staged::Item& item) { return item.size == 0; });
  if (items.empty()) return on_sent();
  std::uint64_t size = 0;
  for (const Staged::Item& item : items) size += item.size;
  transfers_.push_front({message, std::move(items), 0, size, std::move(on_sent)});
}

bool Downloader::advance() {
  while (can_start()) start();
  return !copying_.empty() && send_first();
}

bool Downloader::arm(const Connection::Waker& waker) {
  return can_start() || (!copying_.empty() &&
                         (!copying_.front().error.empty() || copying_.front().copied.ended_or_wake(waker)));
}

bool Downloader::can_start() const noexcept {
  return !transfers_.empty() && !pinned_.is_waiting() && copying_.size() + writing_ < kChunksUnderWay;
}

void Downloader::start() {
  Transfer& first = transfers_.front();
  const std::uint64_t left = first.end - first.offset;
  Copying next{.chunk = {first.message, first.offset, std::min<std::uint64_t>(left, kChunkBytes)}};
  try {
    std::optional<Buffer> room = pinned_.take(first.items.front().gpu(), next.chunk.size);
    if (!room) return;
    next.bytes = std::move(*room);
    copy(first, next);
  } catch (const DeviceError& error) {
    next.error = error.what();
    next.chunk.size = left;
  }
  Copying& copying = copying_.emplace_back(std::move(next));
  Transfer transfer = std::move(first);
  transfers_.pop_front();
  transfer.offset += copying.chunk.size;
  if (transfer.offset == transfer.end) {
    copying.on_sent = std::move(transfer.on_sent);
  } else {
    transfers_.push_back(std::move(transfer));
  }
}

void Downloader::copy(Transfer& transfer, Copying& copying) {
  copying.copied.keep(std::make_shared<const Buffer>(copying.bytes));
  for (std::span<std::byte> room = copying.bytes.bytes(); !room.empty();) {
    Staged::Item& item = transfer.items.front();
    const std::size_t size = std::min(item.size, room.size());
    copying.copied.cover(item.gpu(), item.gpu().downloads());
    copying.copied.keep(item.range);
    item.gpu().download(room.data(), item.data, size);
    room = room.subspan(size);
    item.data += size;
    item.size -= size;
    if (item.size == 0) transfer.items.pop_front();
  }
  copying.copied.record();
}

bool Downloader::send_first() {
  Copying& first = copying_.front();
  try {
    if (first.error.empty() && !first.copied.has_passed()) return false;
  } catch (const DeviceError& error) {
    first.error = error.what();
  }
  if (checksums_ && first.error.empty()) {
    first.chunk.has_crc = 1;
    first.chunk.crc = libdeflate_crc32(0, first.bytes.data(), first.bytes.size());
  }
  Frame note = make_note(NoteType::chunk, first.chunk);
  append_text(note, first.error);
  if (first.error.empty()) note.parts.push_back({std::move(first.bytes)});
  auto on_sent = std::move(first.on_sent);
  copying_.pop_front();
  ++writing_;
  wire_.post(std::move(note), [this, on_sent = std::move(on_sent)] {
    --writing_;
    if (on_sent) on_sent();
  });
  return true;
}

}  // namespace tensorcall::transport::cuda
