// The frames that a connection's two ends exchange about device buffers. docs/wire-format.md has their
// layout. A note's head is two bytes, then one of the structs below, and then what its comment says.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include <tensorcall/error.h>
#include <tensorcall/frame.h>
#include <tensorcall/stats.h>

#include "transport/cuda/gpu.h"
#include "transport/outgoing.h"

namespace tensorcall::transport::cuda {

// No other frame starts with this.
inline constexpr std::byte kNoteMark{0xff};

enum class NoteType : std::uint8_t {
  // From the sender of the buffers.
  knock = 1,    // asks for the door
  probe = 2,    // Probe
  collect = 3,  // asks that the blocks in the handle socket be taken out
  message = 4,  // Message, its entries, its error, and the head of the frame that it stands for
  chunk = 5,    // Chunk, and an error or the bytes as a buffer
  forget = 6,   // the number of a block that the sender has freed
  slice = 7,    // Chunk, and the Entry that lends its bytes
  // From their receiver.
  door = 8,      // the name of an inlet
  no_door = 9,   // why there is none
  verdict = 10,  // Verdict, and why it is no better
  collected = 11,
  release = 12,  // the numbers of loans that have ended
  missed = 13,   // the number of a block that did not come through the handle socket
};

// Asks where and how the buffers of one GPU can arrive.
struct Probe {
  std::int16_t source = 0;
  // What the sender's device map says, or -1.
  std::int16_t target = -1;
  Access access = Access::write;
  std::array<std::uint8_t, 3> reserved{};
  Uuid uuid{};
  // One that is in the handle socket, or 0.
  std::uint64_t block = 0;
};

enum class Reach : std::uint8_t {
  none,       // they cannot arrive at all
  host,       // only as bytes on the connection
  other_gpu,  // the receiver can map them, and copies them to its GPU
  same_gpu,   // the receiver can use them where they lie
};

struct Verdict {
  std::int16_t source = 0;
  Reach reach = Reach::none;
  std::uint8_t reserved = 0;
};

struct Message {
  // For its chunks.
  std::uint64_t id = 0;
  std::uint32_t entries = 0;
  // If there is an error, none of its device buffers arrives.
  std::uint32_t error_bytes = 0;
};

// One device buffer.
struct Entry {
  // Its place among all of the frame's buffers.
  std::uint32_t index = 0;
  std::int16_t source = 0;
  CudaPath path = CudaPath::host;
  // Set if its bytes are among the note's own buffers. `block` is then their CRC-32.
  std::uint8_t is_inline = 0;
  std::uint64_t size = 0;
  // Where it lies, and the number by which the receiver gives it back. Zeros if its bytes follow in pieces.
  std::uint64_t block = 0;
  std::uint64_t offset = 0;
  std::uint64_t loan = 0;
};

// A stretch of all the buffers that a message sends in pieces, laid end to end.
struct Chunk {
  std::uint64_t message = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::uint32_t has_crc = 0;
  std::uint32_t crc = 0;
};

// So that a note fits any limits that a receiver can set.
inline constexpr std::size_t kLongestText = 400;
inline constexpr std::size_t kMostReleases = 100;

static_assert(sizeof(Entry) <= kBytesPerDeviceBuffer);
static_assert(2 + sizeof(Chunk) + kLongestText <= kBytesPerDeviceFrame);

inline bool is_note(const Frame& frame) noexcept { return !frame.head.empty() && frame.head[0] == kNoteMark; }

template <class T>
concept Field = std::has_unique_object_representations_v<T>;

template <Field T>
void append(Frame& note, const T& field) {
  note.head.append(std::as_bytes(std::span(&field, 1)));
}

inline void append_text(Frame& note, std::string_view text) {
  note.head.append(std::as_bytes(std::span(text.substr(0, kLongestText))));
}

template <Field... Fields>
Frame make_note(NoteType type, const Fields&... fields) {
  Frame note{.head = {kNoteMark, static_cast<std::byte>(type)}};
  (append(note, fields), ...);
  return note;
}

// Ends the connection unless `condition` holds.
inline void expect(bool condition) {
  if (!condition) throw SerializationError("the peer sent a malformed note about CUDA tensors");
}

// The note must outlive it.
class NoteReader {
 public:
  explicit NoteReader(const Frame& note) : rest_(std::span(note.head).subspan(1)), type_(read<NoteType>()) {}

  NoteType type() const noexcept { return type_; }
  std::span<const std::byte> rest() const noexcept { return rest_; }

  template <Field T>
  T read() {
    T field;
    std::memcpy(&field, take(sizeof field).data(), sizeof field);
    return field;
  }
  std::string text(std::size_t size) { return {reinterpret_cast<const char*>(take(size).data()), size}; }
  std::string text() { return text(rest_.size()); }

 private:
  std::span<const std::byte> take(std::size_t size) {
    expect(size <= rest_.size());
    return std::exchange(rest_, rest_.subspan(size)).first(size);
  }

  std::span<const std::byte> rest_;
  const NoteType type_;
};

}  // namespace tensorcall::transport::cuda
