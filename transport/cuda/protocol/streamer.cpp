#include "transport/cuda/protocol/streamer.h"

#include <algorithm>

#include <libdeflate.h>

#include "transport/cuda/memory/direct_buffer.h"

namespace tensorcall::transport::cuda {
namespace {

constexpr std::size_t kPiecesUnderWay = 4;

std::vector<Item> slices_of(const Item& window) {
  std::vector<Item> slices(kPiecesUnderWay, window);
  std::byte* next = window.data;
  for (Item& slice : slices) {
    slice.size = window.size / kPiecesUnderWay;
    slice.data = std::exchange(next, next + slice.size);
    slice.owner = std::make_shared<const std::shared_ptr<const void>>(window.owner);
  }
  return slices;
}

bool is_free(const Item& slice) noexcept { return slice.owner.use_count() == 1; }

}  // namespace

void Streamer::add(std::uint64_t message, std::deque<Item> items, const Item* window) {
  std::erase_if(items, [](const Item& item) { return item.size == 0; });
  if (items.empty()) return;
  Transfer& transfer = transfers_.emplace_front(Transfer{.message = message, .items = std::move(items)});
  for (const Item& item : transfer.items) transfer.end += item.size;
  if (window != nullptr) transfer.slices = slices_of(*window);
}

void Streamer::start(std::uint64_t message, std::function<void()> on_sent) {
  Transfer* transfer = find(message);
  if (transfer == nullptr) return on_sent();
  transfer->on_sent = std::move(on_sent);
}

void Streamer::detach(std::uint64_t message) {
  for (Piece& piece : copying_) {
    if (piece.chunk.message == message) settle(piece);
  }
  for (const Lent& lent : lent_) {
    if (lent.message == message) wire_->detach(lent.ticket);
  }
  Transfer* transfer = find(message);
  if (transfer == nullptr) return;
  std::vector<Item*> borrowed;
  for (Item& item : transfer->items) {
    if (item.is_borrowed) borrowed.push_back(&item);
  }
  try {
    Fence copied;
    Copier(*config_.pool, Purpose::holding, &Gpu::downloads, copied).copy(borrowed);
    copied.record();
    copied.wait();
  } catch (const DeviceError& error) {
    transfer->items.clear();
    transfer->error = error.what();
  }
}

void Streamer::cancel(std::uint64_t message) {
  Transfer* transfer = find(message);
  if (transfer != nullptr && std::ranges::any_of(transfer->items, &Item::is_borrowed)) {
    transfer->items.clear();
    transfer->error = "gave up the call before its CUDA tensors had left";
  }
  detach(message);
}

void Streamer::halt() noexcept { std::ranges::for_each(copying_, settle); }

bool Streamer::advance() {
  for (auto next = next_to_cut(); next != transfers_.end(); next = next_to_cut()) cut(next);
  return !copying_.empty() && send_first();
}

bool Streamer::arm(const Connection::Waker& waker) {
  if (next_to_cut() != transfers_.end()) return true;
  if (copying_.empty()) return false;
  Piece& first = copying_.front();
  return !first.error.empty() || first.copied.ended_or_wake(waker, first.is_watched);
}

Streamer::Transfer* Streamer::find(std::uint64_t message) noexcept {
  const auto found = std::ranges::find(transfers_, message, &Transfer::message);
  return found != transfers_.end() ? &*found : nullptr;
}

Streamer::Transfers::iterator Streamer::next_to_cut() noexcept {
  if (copying_.size() + writing_ >= kPiecesUnderWay) return transfers_.end();
  return std::ranges::find_if(transfers_, [&](const Transfer& transfer) {
    const bool has_room =
        transfer.slices.empty() ? !pinned_.is_waiting() : std::ranges::any_of(transfer.slices, is_free);
    return transfer.on_sent && (has_room || !transfer.error.empty());
  });
}

void Streamer::cut(Transfers::iterator transfer) {
  Piece piece{.chunk = {transfer->message, transfer->offset}, .error = transfer->error};
  try {
    if (piece.error.empty() && !take_in_place(*transfer, piece)) {
      if (!find_room(*transfer, piece)) return;
      copy(*transfer, piece);
    }
  } catch (const DeviceError& error) {
    piece.error = error.what();
  }
  if (!piece.error.empty()) piece.chunk.size = transfer->end - transfer->offset;
  transfer->offset += piece.chunk.size;
  if (transfer->offset == transfer->end) {
    piece.on_sent = std::move(transfer->on_sent);
    transfers_.erase(transfer);
  } else {
    transfers_.splice(transfers_.end(), transfers_, transfer);
  }
  copying_.push_back(std::move(piece));
}

// Only the host can compute a checksum.
bool Streamer::take_in_place(Transfer& transfer, Piece& piece) const {
  Item& item = transfer.items.front();
  if (!transfer.slices.empty() || config_.checksums || item.is_spilled || item.size < kSmallestDeviceBytes)
    return false;
  if (!prepare_carrier(wire_, *item.gpu)) return false;
  const std::size_t size = piece.chunk.size = std::min(item.size, kLargestDeviceBytes);
  piece.bytes = direct_buffer(*item.gpu, item.data, size, item.owner);
  piece.reads_borrowed = item.is_borrowed;
  piece.copied.record();
  item.data += size;
  item.size -= size;
  if (item.size == 0) transfer.items.pop_front();
  return true;
}

bool Streamer::find_room(Transfer& transfer, Piece& piece) {
  const std::uint64_t left = transfer.end - transfer.offset;
  if (!transfer.slices.empty()) {
    piece.slice = *std::ranges::find_if(transfer.slices, is_free);
    piece.chunk.size = piece.slice.size = std::min<std::uint64_t>(left, piece.slice.size);
    piece.copied.keep(piece.slice.owner);
    return true;
  }
  piece.chunk.size = std::min<std::uint64_t>(left, kChunkBytes);
  std::optional<Buffer> chunk = pinned_.take(*transfer.items.front().gpu, piece.chunk.size);
  if (!chunk) return false;
  piece.bytes = std::move(*chunk);
  piece.copied.keep(std::make_shared<const Buffer>(piece.bytes));
  return true;
}

void Streamer::copy(Transfer& transfer, Piece& piece) {
  const bool is_slice = piece.slice.owner != nullptr;
  std::span<std::byte> room = is_slice ? std::span(piece.slice.data, piece.slice.size) : piece.bytes.bytes();
  std::vector<core::DeviceCopy> within_gpu;
  while (!room.empty()) {
    Item& item = transfer.items.front();
    Gpu& gpu = *item.gpu;
    const std::size_t size = std::min(item.size, room.size());
    piece.copied.cover(gpu, gpu.downloads());
    piece.copied.keep(item.owner);
    piece.reads_borrowed |= item.is_borrowed;
    if (!is_slice) {
      gpu.download(room.data(), item.data, size);
    } else if (item.is_spilled) {
      gpu.copy(room.data(), item.data, size, gpu.downloads());
    } else {
      within_gpu.push_back({room.data(), item.data, size});
    }
    room = room.subspan(size);
    item.data += size;
    item.size -= size;
    if (item.size == 0) transfer.items.pop_front();
  }
  if (is_slice) piece.slice.gpu->copy_all(within_gpu, piece.slice.gpu->downloads());
  piece.copied.record();
}

bool Streamer::send_first() {
  Piece& first = copying_.front();
  try {
    if (first.error.empty() && !first.copied.has_passed()) return false;
  } catch (const DeviceError& error) {
    first.error = error.what();
  }
  const std::uint64_t message = first.chunk.message;
  const bool is_lent = first.error.empty() && first.reads_borrowed && !first.bytes.device().is_cpu();
  Frame note = note_for(first);
  auto on_sent = std::move(first.on_sent);
  copying_.pop_front();
  ++writing_;
  const auto lent = is_lent ? lent_.insert(lent_.end(), {message}) : lent_.end();
  const std::uint64_t ticket =
      wire_.post(std::move(note),
                 [this, lent, message, on_sent = std::move(on_sent)] { on_written(lent, message, on_sent); });
  if (is_lent) lent->ticket = ticket;
  return true;
}

// A short last piece may overtake those that the wire still reads from the sender's memory.
void Streamer::on_written(std::list<Lent>::iterator lent, std::uint64_t message,
                          std::function<void()> on_sent) {
  --writing_;
  if (lent != lent_.end()) {
    if (lent->on_sent) on_sent = std::move(lent->on_sent);
    lent_.erase(lent);
  }
  if (!on_sent) return;
  const auto other = std::ranges::find(lent_, message, &Lent::message);
  if (other == lent_.end()) return on_sent();
  other->on_sent = std::move(on_sent);
}

Frame Streamer::note_for(Piece& piece) {
  if (piece.error.empty() && piece.slice.owner) {
    if (const Entry entry = exporter_.lend(piece.slice); entry.loan != 0)
      return make_note(NoteType::slice, piece.chunk, entry);
    piece.error = "could not pass its GPU memory to the receiver";
  }
  if (config_.checksums && piece.error.empty()) {
    piece.chunk.has_crc = 1;
    piece.chunk.crc = libdeflate_crc32(0, piece.bytes.data(), piece.bytes.size());
  }
  Frame note = make_note(NoteType::chunk, piece.chunk);
  append_text(note, piece.error);
  if (piece.error.empty()) note.parts.push_back({std::move(piece.bytes)});
  return note;
}

void Streamer::settle(Piece& piece) noexcept {
  if (!piece.reads_borrowed || !piece.error.empty()) return;
  try {
    piece.copied.wait();
    if (const DeviceBytes* on_gpu = DeviceBytes::of(piece.bytes)) {
      const Buffer copy = Buffer::allocate(piece.bytes.size());
      on_gpu->download(copy.bytes(), piece.bytes.data());
      piece.bytes = copy;
    }
  } catch (const std::exception& error) {
    piece.error = error.what();
  }
}

}  // namespace tensorcall::transport::cuda
