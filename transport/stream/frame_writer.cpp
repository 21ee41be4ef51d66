#include "transport/stream/frame_writer.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cstring>

namespace tensorcall::transport {
namespace {

// Up to here a frame is one chunk, and is copied if the stream has no room for it.
constexpr std::size_t kSmallFrame = std::size_t{64} << 10;
// Up to here, copying a frame into a shared write costs less than a write of its own.
constexpr std::size_t kCoalescedFrame = std::size_t{4} << 10;
// Here, copying a frame into one range costs as much as describing several.
constexpr std::size_t kFlatFrame = std::size_t{2} << 10;
// Bounds both the wait of a small frame and the work in one call.
constexpr std::size_t kChunk = std::size_t{1} << 20;
constexpr std::size_t kHeaderWords = sizeof(ChunkHeader) / sizeof(std::uint64_t);

// Shows `visit` the frame's bytes that travel in the stream.
template <class Visit>
void for_each_streamed(const Frame& frame, std::span<const Location> locations, Visit visit) {
  visit(frame.head.data(), frame.head.size());
  std::size_t buffers = 0;
  for (const Frame::Part& part : frame.parts) {
    if (!part.continues) ++buffers;
    if (locations.empty() || locations[buffers - 1] == kInStream)
      visit(part.buffer.data(), part.buffer.size());
  }
}

void describe(const Frame& frame, std::span<const Location> locations, ChunkHeader::Type type,
              auto& opening) {
  ChunkHeader header{.type = type, .located = !locations.empty(), .length = frame.head.size()};
  opening.resize(kHeaderWords);
  std::size_t size_word = 0;
  for (const Frame::Part& part : frame.parts) {
    if (!part.continues) {
      size_word = opening.size();
      opening.push_back(0);
      if (header.located) opening.push_back(locations[header.buffer_count]);
      ++header.buffer_count;
    }
    opening[size_word] += part.buffer.size();
  }
  std::memcpy(opening.data(), &header, sizeof header);
}

// The usual small frame has at most one buffer. Copying it into one range costs less than describing several.
// Returns how much of `room` it takes, or 0 if it is not such a frame.
std::size_t flatten(const Frame& frame, std::span<std::byte> room) noexcept {
  if (frame.parts.size() > 1) return 0;
  const std::span<const std::byte> bytes =
      frame.parts.empty() ? std::span<std::byte>() : frame.parts[0].buffer.bytes();
  const ChunkHeader header{.buffer_count = static_cast<std::uint32_t>(frame.parts.size()),
                           .length = frame.head.size()};
  const std::uint64_t entry = bytes.size();
  const std::size_t opening = sizeof header + header.buffer_count * sizeof entry;
  const std::size_t size = opening + header.length + entry;
  if (size > room.size()) return 0;
  std::memcpy(room.data(), &header, sizeof header);
  std::memcpy(room.data() + sizeof header, &entry, sizeof entry);
  std::copy(bytes.begin(), bytes.end(),
            std::copy(frame.head.begin(), frame.head.end(), room.data() + opening));
  return size;
}

}  // namespace

[[gnu::hot]] bool FrameWriter::send(Frame& frame, bool more, std::span<const Location> locations) {
  std::array<std::byte, kFlatFrame> room;
  const iovec flat{room.data(), locations.empty() ? flatten(frame, room) : 0};
  if (flat.iov_len == 0) return send_in_ranges(frame, more, locations);
  send_whole({&flat, 1}, flat.iov_len, more);
  return true;
}

[[gnu::hot]] void FrameWriter::send_whole(std::span<const iovec> chunk, std::size_t size, bool more) {
  const bool put_off = more && size <= kCoalescedFrame && queued_.size() < kSmallFrame;
  if (put_off || !idle()) {
    enqueue(chunk, 0);
    if (!put_off && large_.empty()) write_batch();
    return;
  }
  const std::size_t written = stream_.write(chunk);
  bytes_written_ += written;
  if (written != size) enqueue(chunk, written);
}

bool FrameWriter::send_in_ranges(Frame& frame, bool more, std::span<const Location> locations) {
  std::size_t size = 0;
  for_each_streamed(frame, locations, [&](const std::byte*, std::size_t bytes) { size += bytes; });
  if (size <= kSmallFrame) {
    Opening opening;
    describe(frame, locations, ChunkHeader::Type::whole, opening);
    SpanQueue chunk;
    chunk.push(opening.data(), opening.size() * sizeof(std::uint64_t));
    for_each_streamed(frame, locations,
                      [&](const std::byte* data, std::size_t bytes) { chunk.push(data, bytes); });
    send_whole(chunk.spans(), chunk.bytes(), more);
    return true;
  }

  const bool was_idle = idle();
  Large& large = large_.emplace_back();
  large.frame = std::move(frame);
  large.has_locations = !locations.empty();
  describe(large.frame, locations, ChunkHeader::Type::open, large.opening);
  for_each_streamed(large.frame, locations,
                    [&](const std::byte* data, std::size_t bytes) { large.body.push(data, bytes); });
  if (!was_idle) return false;
  write_batch();
  if (!front_is_written()) return false;
  frame = std::move(large.frame);
  large_.pop_front();
  return true;
}

bool FrameWriter::flush(std::vector<Frame>& finished) {
  if (idle()) return false;
  const bool moved = write_batch();
  if (!front_is_written()) return moved;
  finished.push_back(std::move(large_.front().frame));
  large_.pop_front();
  return true;
}

void FrameWriter::detach(std::uint64_t ticket) {
  while (!detach_some(ticket)) {
  }
}

// It copies from the end, and so meets the writing, which goes on from the start.
bool FrameWriter::detach_some(std::uint64_t ticket) {
  const auto large = find(ticket);
  if (large == large_.end()) return true;
  const std::size_t unsent = large->body.bytes();
  if (large->copy.size() < unsent) large->copy = Buffer::allocate(unsent);
  std::byte* const start = large->copy.data() + large->copy.size() - unsent;
  const std::size_t missing = unsent - std::min(unsent, large->copied_bytes);
  const std::size_t step = std::min(missing, kChunk);
  large->body.peek(missing - step, {start + missing - step, step});
  large->copied_bytes += step;
  if (step != missing) return false;
  if (large == large_.begin()) copy_batch();
  large->body.clear();
  large->body.push(start, unsent);
  return true;
}

bool FrameWriter::cancel(std::uint64_t ticket, std::vector<Frame>& finished) {
  const auto large = find(ticket);
  if (large == large_.end()) return false;
  if (large == large_.begin()) copy_batch();
  // Its last chunk has begun, so the frame will arrive.
  if (large->body.empty()) return false;
  const ChunkHeader abort{.type = ChunkHeader::Type::abort};
  if (large->opened) {
    queued_.append(std::as_bytes(std::span(&abort, 1)));
  } else if (large->has_locations) {
    // What lies outside the stream is the receiver's already, and only the opening tells it so.
    aborted_.append(std::as_bytes(std::span(large->opening)));
    aborted_.append(std::as_bytes(std::span(&abort, 1)));
  }
  finished.push_back(std::move(large->frame));
  large_.erase(large);
  return true;
}

void FrameWriter::trim() {
  if (!idle()) return;
  queued_ = ByteVector();
  batch_bytes_ = ByteVector();
}

std::list<FrameWriter::Large>::iterator FrameWriter::find(std::uint64_t ticket) {
  return std::find_if(large_.begin(), large_.end(),
                      [&](const Large& large) { return large.frame.ticket == ticket; });
}

void FrameWriter::enqueue(std::span<const iovec> chunk, std::size_t written) {
  for (const iovec& range : chunk) {
    const std::size_t skipped = std::min(written, range.iov_len);
    queued_.append({static_cast<const std::byte*>(range.iov_base) + skipped, range.iov_len - skipped});
    written -= skipped;
  }
}

bool FrameWriter::write_batch() {
  if (batch_.empty()) start_batch();
  if (batch_.empty()) return false;
  const std::size_t written = stream_.write(batch_.spans());
  batch_.skip(written);
  bytes_written_ += written;
  if (batch_.empty()) batch_uses_front_ = false;
  return written != 0;
}

// A batch takes from both queues, so neither starves the other.
void FrameWriter::start_batch() {
  assert(batch_.empty() && !batch_uses_front_);
  batch_bytes_.clear();
  if (!aborted_.empty() && (large_.empty() || !large_.front().opened)) {
    queued_.append(aborted_);
    aborted_.clear();
  }
  if (!queued_.empty()) std::swap(batch_bytes_, queued_);
  batch_.push(batch_bytes_.data(), batch_bytes_.size());
  if (large_.empty() || large_.front().body.empty()) return;

  Large& large = large_.front();
  if (!std::exchange(large.opened, true)) {
    batch_.push(large.opening.data(), large.opening.size() * sizeof(std::uint64_t));
  }
  // A short tail rides along instead of costing a write of its own.
  const std::size_t size = large.body.bytes() <= kChunk + kSmallFrame ? large.body.bytes() : kChunk;
  batch_header_ = {.type = ChunkHeader::Type::data, .length = size};
  batch_.push(&batch_header_, sizeof batch_header_);
  large.body.pop(size, [&](const std::byte* data, std::size_t bytes) { batch_.push(data, bytes); });
  batch_uses_front_ = true;
}

// A chunk that has begun must be finished. This lets it finish without the first large frame's memory.
void FrameWriter::copy_batch() {
  if (!std::exchange(batch_uses_front_, false)) return;
  ByteVector copy;
  copy.resize(batch_.bytes());
  batch_.copy_to(copy.data(), copy.size());
  batch_bytes_ = std::move(copy);
  batch_.push(batch_bytes_.data(), batch_bytes_.size());
}

bool FrameWriter::front_is_written() const noexcept {
  return !large_.empty() && large_.front().body.empty() && !batch_uses_front_;
}

}  // namespace tensorcall::transport
