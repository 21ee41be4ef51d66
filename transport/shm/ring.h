// One direction of a shared-memory connection: a stream of bytes from one writer to one reader. A small
// message may also be a record of its own, outside the stream, which spares it all framing.
//
// The reader polls the next record's own header instead of a shared index, so a small message costs one
// cache miss less. Each side keeps its position privately and trusts nothing that the other can write.
#pragma once

#include <sys/uio.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorcall::transport {

// Lies in shared memory, and starts out as zeros but for the salt. Words that different sides write are two
// cache lines apart, because processors fetch lines in pairs.
struct Ring {
  static constexpr std::size_t kCapacity = std::size_t{256} << 10;

  // Random. It makes sure that old bytes never pass for the header of a new record.
  alignas(128) std::uint64_t salt;
  // The writer may reuse everything before this position.
  alignas(128) std::atomic<std::uint64_t> released;
  // One more than the position at which the reader went to sleep, or 0. With the position, a writer can tell
  // a reader that is asleep from one that has taken the record and dozed off again.
  alignas(128) std::atomic<std::uint64_t> reader_asleep;
  // Connection::wake_word of the side that reads this ring.
  std::atomic<std::uint32_t> wake_word;
  alignas(128) std::atomic<std::uint64_t> writer_asleep;
  alignas(4096) std::byte records[kCapacity];
};

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring), salt_(ring.salt) {}

  std::size_t write(std::span<const iovec> spans);
  // Returns false, and writes nothing, if it cannot be one record just now.
  bool write_message(std::span<const std::byte> message);
  // After a write. True at most once for each time that the reader went to sleep.
  bool must_wake_reader() noexcept;
  // Asks to be woken when there is room. Returns false if there is room already.
  bool sleep();

 private:
  bool write_record(std::span<const std::byte> bytes, std::uint64_t flags);
  [[gnu::noinline]] std::size_t write_records(std::span<const iovec> spans);
  void publish(const std::byte* first_line, std::size_t size, std::uint64_t flags = 0) noexcept;
  void prefetch(std::size_t size);
  std::size_t room_for_record();
  std::size_t room(std::size_t wanted);

  Ring& ring_;
  const std::uint64_t salt_;
  std::uint64_t position_ = 0;
  std::uint64_t released_ = 0;
};

class RingReader {
 public:
  explicit RingReader(Ring& ring) : ring_(ring), salt_(ring.salt) {}

  // It stops at a message.
  std::size_t read(std::span<const iovec> spans);
  // After `has_data`. Empty unless that is a message. Its bytes last until `must_wake_writer`, and the peer
  // can change them.
  std::span<const std::byte> take_message();
  // After a read. Gives room back now and then, and says whether the writer was waiting for it.
  bool must_wake_writer() noexcept;
  // Asks to be woken by the next write. Returns false if there is something to read already.
  bool sleep() noexcept;
  void stay_awake() noexcept;
  bool has_data() const noexcept;

 private:
  void open_record();

  Ring& ring_;
  const std::uint64_t salt_;
  // The record at position_ has `size_` bytes, of which `taken_` are read. Both are 0 until it has arrived.
  std::uint64_t position_ = 0;
  std::size_t size_ = 0;
  std::size_t taken_ = 0;
  bool is_message_ = false;
  std::uint64_t released_ = 0;
  bool just_woke_ = false;
};

}  // namespace tensorcall::transport
