// What the two ends say about lanes, on the connection and on the lanes themselves. docs/wire-format.md has
// the layout.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include <tensorcall/error.h>
#include <tensorcall/frame.h>

namespace tensorcall::transport::lanes {

// Ends the connection unless `condition` holds.
inline void require_sound(bool condition) {
  if (!condition) throw SerializationError("the peer sent a malformed message about lanes");
}

// The start of a frame's head.
struct Message {
  // No other frame starts with this.
  static constexpr std::array<unsigned char, 7> kMark = {0xfe, 'l', 'a', 'n', 'e', 's', 0};

  enum class Type : std::uint8_t {
    // On the connection.
    wanted = 1,  // the dialer asks for an offer
    offer = 2,   // the acceptor takes `size` lanes; its further addresses follow
    frame = 3,   // frame `id` has `size` buffers; their sizes and its head are the note's buffer
    abort = 4,   // the last `size` bytes of frame `id` will not come
    broken = 5,  // a lane has failed
    // On a lane, where the bytes are the next frame. On the connection they are the note's buffer.
    stripe = 6,  // `size` bytes of frame `id`, from `offset` on
    // On a lane. Stripes may be sent once the peer's hello has come, and until one's own bye.
    hello = 7,
    bye = 8,
  };

  static bool starts(const Frame& frame) noexcept {
    return frame.head.size() >= sizeof(Message) &&
           std::memcmp(frame.head.data(), kMark.data(), kMark.size()) == 0;
  }
  static Message of(const Frame& frame) {
    require_sound(starts(frame));
    Message message;
    std::memcpy(&message, frame.head.data(), sizeof message);
    return message;
  }
  Frame to_frame() const {
    Frame frame;
    frame.head.append(std::as_bytes(std::span(this, 1)));
    return frame;
  }

  std::array<unsigned char, 7> mark = kMark;
  Type type{};
  std::uint64_t id = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

static_assert(sizeof(Message) == 32);

}  // namespace tensorcall::transport::lanes
