// One direction of a shared-memory connection: a stream of bytes from one writer to one reader.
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
  alignas(128) std::atomic<std::uint64_t> writer_asleep;
  alignas(4096) std::byte records[kCapacity];
};

class RingWriter {
 public:
  explicit RingWriter(Ring& ring) : ring_(ring), salt_(ring.salt) {}

  std::size_t write(std::span<const iovec> spans);
  // After a write. True at most once for each time that the reader went to sleep.
  bool must_wake_reader() noexcept;
  // Asks to be woken when there is room. Returns false if there is room already.
  bool sleep();

 private:
  std::size_t write_record(const iovec& span) noexcept;
  [[gnu::noinline]] std::size_t write_records(std::span<const iovec> spans);
  void publish(const std::byte* first_line, std::size_t size) noexcept;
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

  std::size_t read(std::span<const iovec> spans);
  // After a read. Gives room back now and then, and says whether the writer was waiting for it.
  bool must_wake_writer() noexcept;
  // Asks to be woken by the next write. Returns false if there is something to read already.
  bool sleep() noexcept;
  void stay_awake() noexcept;
  bool has_data() const noexcept;

 private:
  Ring& ring_;
  const std::uint64_t salt_;
  // The record at position_ has `size_` bytes, of which `taken_` are read. Both are 0 until it has arrived.
  std::uint64_t position_ = 0;
  std::size_t size_ = 0;
  std::size_t taken_ = 0;
  std::uint64_t released_ = 0;
  bool just_woke_ = false;
};

}  // namespace tensorcall::transport
