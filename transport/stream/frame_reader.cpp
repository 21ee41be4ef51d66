#include "transport/stream/frame_reader.h"

#include <algorithm>
#include <cassert>
#include <cstring>
#include <limits>

namespace tensorcall::transport {
namespace {

using Type = ChunkHeader::Type;

// What lands here is copied once more, so it is only large enough to take in many small frames at once.
constexpr std::size_t kStaging = std::size_t{16} << 10;
constexpr std::size_t kSpansPerRead = 255;

template <class T>
T load(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

[[noreturn]] void throw_not_a_frame() {
  throw SerializationError("the peer sent bytes that are not a tensorcall frame");
}

std::size_t entry_size(const ChunkHeader& header) {
  return sizeof(std::uint64_t) + (header.located ? sizeof(Location) : 0);
}

template <class Visit>
void for_each_entry(const ChunkHeader& header, const std::byte* table, Visit visit) {
  for (std::uint32_t i = 0; i < header.buffer_count; ++i, table += entry_size(header)) {
    visit(load<std::uint64_t>(table),
          header.located ? load<Location>(table + sizeof(std::uint64_t)) : kInStream);
  }
}

// Holds the frame against the limits, and returns how many of its bytes are in the stream.
std::uint64_t checked_size(const ChunkHeader& header, const std::byte* table, const Intake& intake) {
  std::uint64_t total = header.length;
  std::uint64_t streamed = header.length;
  for_each_entry(header, table, [&](std::uint64_t size, Location location) {
    if (__builtin_add_overflow(total, size, &total)) {
      throw SerializationError("the peer sent a frame whose sizes overflow");
    }
    if (location == kInStream) streamed += size;
  });
  intake.check(header.length, header.buffer_count, total);
  return streamed;
}

// Returns false, and does not call `write`, if the memory was lent and has been taken back.
template <class Write>
bool write_unless_taken_back(LentMemory* lent, Write write) {
  if (lent != nullptr) [[unlikely]]
    return lent->unless_taken_back(write);
  write();
  return true;
}

}  // namespace

FrameReader::FrameReader(ByteStream& stream) : stream_(stream), staging_(Buffer::allocate(kStaging)) {}

Connection::Step FrameReader::receive(Frame& frame, const Intake& intake) {
  using Step = Connection::Step;
  if (!has_work_ || !parse(frame, intake)) {
    has_work_ = false;
    if (std::exchange(drained_, false) || !read()) return Step::idle;
    if (!parse(frame, intake)) {
      drained_ = false;
      return Step::progress;
    }
  }
  has_work_ = staged() != 0;
  return Step::frame;
}

// Consumes staged bytes, and returns true as soon as they complete a frame.
[[gnu::hot]] bool FrameReader::parse(Frame& frame, const Intake& intake) {
  while (current_ == nullptr || fill_chunk(intake)) {
    if (current_ != nullptr) {
      Incoming& incoming = *std::exchange(current_, nullptr);
      if (incoming.missing == 0) {
        frame = std::move(incoming.frame);
        incoming.lent = nullptr;
        incoming.open = false;
        return true;
      }
    }
    needed_ = sizeof(ChunkHeader);
    if (staged() < needed_) return false;
    const auto header = load<ChunkHeader>(staging_.data() + begin_);
    if (header.located > 1 || header.reserved != 0) throw_not_a_frame();
    if (header.type == Type::whole || header.type == Type::open) {
      intake.check(header.length, header.buffer_count, header.length);
      needed_ += header.buffer_count * entry_size(header);
      if (staged() < needed_) return false;
    }
    const std::byte* table = staging_.data() + begin_ + sizeof header;
    begin_ += needed_;
    if (begin_chunk(header, table, frame, intake)) return true;
  }
  return false;
}

// Returns whether the current chunk is complete.
bool FrameReader::fill_chunk(const Intake& intake) {
  Incoming& incoming = *current_;
  while (true) {
    if (incoming.body.empty() && !incoming.sizes.empty()) add_parts(incoming, intake);
    const std::size_t size = std::min({chunk_left_, staged(), incoming.body.bytes()});
    if (size == 0) return chunk_left_ == 0;
    if (!write_unless_taken_back(incoming.lent,
                                 [&] { incoming.body.fill_from(staging_.data() + begin_, size); }))
      incoming.body.skip(size);
    begin_ += size;
    chunk_left_ -= size;
    incoming.missing -= size;
  }
}

// Returns true if the chunk is a frame and is all there, which is the usual case for a small one.
[[gnu::hot]] bool FrameReader::begin_chunk(const ChunkHeader& header, const std::byte* table, Frame& frame,
                                           const Intake& intake) {
  if (header.type == Type::whole) {
    const std::uint64_t size = checked_size(header, table, intake);
    if (size <= staged()) {
      allocate(frame, header, table, intake, [&](std::span<std::byte> to, LentMemory* lent) {
        const std::byte* from = staging_.data() + std::exchange(begin_, begin_ + to.size());
        write_unless_taken_back(lent, [&] { std::copy_n(from, to.size(), to.data()); });
      });
      return true;
    }
    open(small_, header, table, intake);
    current_ = &small_;
    chunk_left_ = small_.missing = size;
  } else if (header.type == Type::open && !large_.open) {
    large_.missing = checked_size(header, table, intake);
    open(large_, header, table, intake);
  } else if (header.type == Type::data && large_.open && header.length <= large_.missing) {
    current_ = &large_;
    chunk_left_ = header.length;
  } else if (header.type == Type::abort && large_.open) {
    large_ = Incoming();
  } else {
    throw_not_a_frame();
  }
  return false;
}

void FrameReader::open(Incoming& incoming, const ChunkHeader& header, const std::byte* table,
                       const Intake& intake) {
  incoming.open = true;
  // What lies outside the stream must be taken at once, since the frame may yet be dropped.
  if (header.type == Type::open && intake.place && header.located == 0 && header.length != 0) {
    incoming.frame.head.resize(header.length);
    incoming.body.push(incoming.frame.head.data(), header.length);
    for_each_entry(header, table, [&](std::uint64_t size, Location) { incoming.sizes.push_back(size); });
    return;
  }
  allocate(incoming.frame, header, table, intake,
           [&](std::span<std::byte> to, LentMemory* lent) { incoming.expect(to, lent); });
}

void FrameReader::add_parts(Incoming& incoming, const Intake& intake) {
  intake.add_parts(incoming.frame, incoming.sizes);
  incoming.sizes.clear();
  for (const Frame::Part& part : incoming.frame.parts)
    incoming.expect(part.buffer.bytes(), LentMemory::of(part.buffer));
}

// Gives the frame its memory, and shows `fill` each range whose bytes are in the stream.
template <class Fill>
void FrameReader::allocate(Frame& frame, const ChunkHeader& header, const std::byte* table,
                           const Intake& intake, Fill fill) {
  frame.head.resize(header.length);
  fill({frame.head.data(), frame.head.size()}, nullptr);
  frame.parts.reserve(header.buffer_count);
  for_each_entry(header, table, [&](std::uint64_t size, Location location) {
    if (location != kInStream) return frame.parts.push_back({stream_.locate(location, size, intake)});
    frame.parts.push_back({intake.allocate(size, Device())});
    const Buffer& buffer = frame.parts.back().buffer;
    fill({buffer.data(), size}, LentMemory::of(buffer));
  });
}

// Once a frame's memory has been taken back, its bytes pass through the staging area, where they are dropped.
[[gnu::hot]] bool FrameReader::read() {
  if (current_ == nullptr || current_->lent == nullptr) return read_stream(current_);
  bool has_read = false;
  return current_->lent->unless_taken_back([&] { has_read = read_stream(current_); }) ? has_read
                                                                                      : read_stream(nullptr);
}

// Reads the rest of the current chunk into `target`, unless that is null, and what follows into the staging
// area.
[[gnu::hot]] bool FrameReader::read_stream(Incoming* target) {
  assert(begin_ <= end_ && end_ <= staging_.size());
  const std::size_t kept = staged();
  if (const std::size_t capacity = std::max(needed_, kStaging); capacity != staging_.size()) {
    const Buffer old = std::exchange(staging_, Buffer::allocate(capacity));
    std::memcpy(staging_.data(), old.data() + begin_, kept);
  } else if (kept != 0) {
    std::memmove(staging_.data(), staging_.data() + begin_, kept);
  }
  begin_ = 0;
  end_ = kept;

  detail::SmallVector<iovec, kSpansPerRead + 1> spans;
  std::size_t direct = 0;
  std::size_t room = staging_.size() - end_;
  if (target != nullptr) {
    for (const iovec& span : target->body.spans()) {
      if (direct == chunk_left_ || spans.size() == kSpansPerRead) break;
      spans.push_back({span.iov_base, std::min(span.iov_len, chunk_left_ - direct)});
      direct += spans.back().iov_len;
    }
    if (direct < chunk_left_) {
      room = 0;
    } else if (chunk_left_ < target->missing) {
      // More of this frame follows. Taking only its header keeps its bytes out of the staging area.
      room = sizeof(ChunkHeader);
    }
  }
  if (room != 0) spans.push_back({staging_.data() + end_, room});

  const std::size_t size = stream_.read(spans);
  if (size == 0) return false;
  bytes_read_ += size;
  drained_ = size < direct + room;
  direct = std::min(direct, size);
  if (direct != 0) {
    target->body.skip(direct);
    target->missing -= direct;
  }
  chunk_left_ -= direct;
  end_ += size - direct;
  return true;
}

}  // namespace tensorcall::transport
