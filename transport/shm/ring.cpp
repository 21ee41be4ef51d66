#include "transport/shm/ring.h"

#include <algorithm>
#include <array>
#include <cassert>
#include <cstring>
#include <utility>

#include <tensorcall/error.h>

#include "core/os/system.h"

// Going to sleep and waking follow one pattern on both sides: store one word, then load the other side's.
// All four accesses are sequentially consistent, so at least one side sees the other's store.

namespace tensorcall::transport {
namespace {

constexpr std::size_t kLine = 64;
// Short enough that the reader copies one record out while the writer copies the next one in.
constexpr std::size_t kMaxRecord = std::size_t{16} << 10;
constexpr std::size_t kMaxPrefetch = std::size_t{8} << 10;
// Releasing room costs the writer a cache miss, so it is done in steps.
constexpr std::size_t kReleaseStep = Ring::kCapacity / 8;

// Starts on a cache line. The record's bytes follow, and never wrap around.
struct RecordHeader {
  std::atomic<std::uint64_t> stamp;
  std::atomic<std::uint64_t> size;
};

// Added to the size of a record that is no part of the stream.
constexpr std::uint64_t kMessage = std::uint64_t{1} << 32;

// The bytes that share a line with the header.
using FirstLine = std::array<std::byte, kLine - sizeof(RecordHeader)>;

RecordHeader& header_at(Ring& ring, std::uint64_t position) {
  return *reinterpret_cast<RecordHeader*>(ring.records + position % Ring::kCapacity);
}

std::byte* bytes_of(RecordHeader& header) { return reinterpret_cast<std::byte*>(&header + 1); }
std::size_t until_wrap(std::uint64_t position) { return Ring::kCapacity - position % Ring::kCapacity; }
std::size_t footprint(std::size_t size) { return core::round_up(sizeof(RecordHeader) + size, kLine); }

// Odd, so never the zero of fresh memory.
std::uint64_t stamp_for(std::uint64_t position, std::uint64_t salt) { return (position ^ salt) | 1; }

void prefetch_for_writing(const void* address) {
#ifdef __x86_64__
  // The built-in would only prefetch for reading, unless the build were for newer processors alone.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(address)));
#else
  __builtin_prefetch(address, 1);
#endif
}

[[noreturn]] void throw_corrupt() { throw SerializationError("the peer corrupted the shared ring"); }

// Walks a list of ranges piece by piece.
class SpanCursor {
 public:
  explicit SpanCursor(std::span<const iovec> spans) : next_(spans.begin()), end_(spans.end()) {}

  bool done() const noexcept { return next_ == end_; }

  std::span<std::byte> take(std::size_t most) noexcept {
    const std::span piece(static_cast<std::byte*>(next_->iov_base) + offset_,
                          std::min(most, next_->iov_len - offset_));
    offset_ += piece.size();
    if (offset_ == next_->iov_len) {
      ++next_;
      offset_ = 0;
    }
    return piece;
  }

  std::size_t gather(std::byte* destination, std::size_t most) noexcept {
    std::size_t size = 0;
    while (!done() && size < most) {
      const auto piece = take(most - size);
      std::memcpy(destination + size, piece.data(), piece.size());
      size += piece.size();
    }
    return size;
  }

 private:
  std::span<const iovec>::iterator next_;
  std::span<const iovec>::iterator end_;
  std::size_t offset_ = 0;
};

}  // namespace

std::size_t RingWriter::write(std::span<const iovec> spans) {
  if (spans.size() == 1 &&
      write_record({static_cast<const std::byte*>(spans[0].iov_base), spans[0].iov_len}, 0))
    return spans[0].iov_len;
  const std::size_t total = write_records(spans);
  prefetch(total);
  return total;
}

bool RingWriter::write_message(std::span<const std::byte> message) { return write_record(message, kMessage); }

bool RingWriter::write_record(std::span<const std::byte> bytes, std::uint64_t flags) {
  if (bytes.size() < sizeof(FirstLine) || footprint(bytes.size()) > room_for_record()) return false;
  std::memcpy(bytes_of(header_at(ring_, position_)) + sizeof(FirstLine), bytes.data() + sizeof(FirstLine),
              bytes.size() - sizeof(FirstLine));
  publish(bytes.data(), bytes.size(), flags);
  prefetch(bytes.size());
  return true;
}

// The next write is likely of the same size. Taking its lines from the reader's cache now hides those misses
// behind the wait for an answer. The first two lines are left alone, as the reader polls them.
void RingWriter::prefetch(std::size_t size) {
  if (footprint(size) <= 2 * kLine) return;
  const std::size_t ahead = std::min({footprint(size), room(0), kMaxPrefetch});
  for (std::size_t offset = 2 * kLine; offset < ahead; offset += kLine)
    prefetch_for_writing(&header_at(ring_, position_ + offset));
}

std::size_t RingWriter::write_records(std::span<const iovec> spans) {
  std::size_t total = 0;
  for (SpanCursor source(spans); !source.done() && total < Ring::kCapacity;) {
    const std::size_t space = room_for_record();
    if (space == 0) break;
    FirstLine first{};
    std::size_t size = source.gather(first.data(), first.size());
    size += source.gather(bytes_of(header_at(ring_, position_)) + size, space - sizeof(RecordHeader) - size);
    publish(first.data(), size);
    total += size;
  }
  return total;
}

// The reader polls the first line, and takes it back between any two stores that are not close together. So
// that line is written last, in one go.
void RingWriter::publish(const std::byte* first_line, std::size_t size, std::uint64_t flags) noexcept {
  assert(footprint(size) <= until_wrap(position_) &&
         position_ + footprint(size) - released_ <= Ring::kCapacity);
  RecordHeader& header = header_at(ring_, position_);
  std::memcpy(bytes_of(header), first_line, sizeof(FirstLine));
  header.size.store(size | flags, std::memory_order_relaxed);
  header.stamp.store(stamp_for(position_, salt_));
  position_ += footprint(size);
}

std::size_t RingWriter::room_for_record() {
  return std::min({room(kMaxRecord), until_wrap(position_), kMaxRecord});
}

bool RingWriter::must_wake_reader() noexcept {
  std::uint64_t asleep = ring_.reader_asleep.load();
  // If the exchange fails, the reader has been awake since the write, and has seen it.
  return asleep != 0 && asleep - 1 < position_ && ring_.reader_asleep.compare_exchange_strong(asleep, 0);
}

bool RingWriter::sleep() {
  ring_.writer_asleep.store(1);
  return room(kLine) == 0;
}

std::size_t RingWriter::room(std::size_t wanted) {
  if (Ring::kCapacity - (position_ - released_) < wanted) {
    const std::uint64_t released = ring_.released.load();
    if (released < released_ || released > position_ || released % kLine != 0) throw_corrupt();
    released_ = released;
  }
  return Ring::kCapacity - (position_ - released_);
}

std::size_t RingReader::read(std::span<const iovec> spans) {
  std::size_t total = 0;
  // Stopping after a step lets the caller release room, so that the writer never runs dry.
  for (SpanCursor destination(spans); !destination.done() && total < kReleaseStep && has_data();) {
    RecordHeader& header = header_at(ring_, position_);
    if (size_ == 0) open_record();
    if (is_message_) break;
    while (!destination.done() && taken_ < size_) {
      const auto piece = destination.take(size_ - taken_);
      std::memcpy(piece.data(), bytes_of(header) + taken_, piece.size());
      taken_ += piece.size();
      total += piece.size();
    }
    if (taken_ == size_) {
      position_ += footprint(size_);
      size_ = taken_ = 0;
    }
  }
  return total;
}

std::span<const std::byte> RingReader::take_message() {
  if (size_ == 0) open_record();
  if (!is_message_) return {};
  const std::span message(bytes_of(header_at(ring_, position_)), std::exchange(size_, 0));
  position_ += footprint(message.size());
  return message;
}

void RingReader::open_record() {
  // A reader that woke for one reply sleeps again right after it. The writer has just looked at that word,
  // and this gets it back while the reply is being parsed.
  if (std::exchange(just_woke_, false)) prefetch_for_writing(&ring_.reader_asleep);
  const std::uint64_t word = header_at(ring_, position_).size.load(std::memory_order_relaxed);
  is_message_ = (word & kMessage) != 0;
  size_ = word & ~kMessage;
  if (size_ == 0 || size_ > until_wrap(position_) - sizeof(RecordHeader)) throw_corrupt();
}

bool RingReader::must_wake_writer() noexcept {
  if (position_ - released_ < kReleaseStep) return false;
  released_ = position_;
  ring_.released.store(released_);
  return ring_.writer_asleep.load() != 0 && ring_.writer_asleep.exchange(0) != 0;
}

bool RingReader::sleep() noexcept {
  if (ring_.reader_asleep.load(std::memory_order_relaxed) != position_ + 1)
    ring_.reader_asleep.store(position_ + 1);
  return !has_data();
}

// Relaxed: a writer that misses this only rings once for nothing.
void RingReader::stay_awake() noexcept {
  ring_.reader_asleep.store(0, std::memory_order_relaxed);
  just_woke_ = true;
}

bool RingReader::has_data() const noexcept {
  // Most records take two lines. This has both misses overlap.
  __builtin_prefetch(&header_at(ring_, position_ + kLine));
  return size_ != 0 || header_at(ring_, position_).stamp.load() == stamp_for(position_, salt_);
}

}  // namespace tensorcall::transport
