// What a transport moves: a head of metadata, and buffers that are never copied on the way to it.
#pragma once

#include <cstddef>
#include <cstdint>

#include <tensorcall/buffer.h>
#include <tensorcall/detail/small_vector.h>

namespace tensorcall {

struct Frame {
  struct Part {
    Buffer buffer;
    // This part and the one before it arrive as a single buffer. Never set on a received part.
    bool continues = false;
  };

  // These work like a std::vector, with `append` for a span, except that `resize` leaves new bytes unset.
  using Head = detail::SmallVector<std::byte, 128>;
  using Parts = detail::SmallVector<Part, 2>;

  // The head arrives in the receiver's private memory.
  Head head;
  // The parts arrive in order. Each is aligned to Buffer::kAlignment, writable and owned by the receiver.
  Parts parts;
  // The sender's name for the frame while a connection holds it. It does not travel.
  std::uint64_t ticket = 0;

  // Bytes in the head and all parts.
  std::uint64_t size() const noexcept {
    std::uint64_t total = head.size();
    for (const Part& part : parts) total += part.buffer.size();
    return total;
  }

  // How many buffers arrive.
  std::size_t buffer_count() const noexcept {
    std::size_t count = 0;
    for (const Part& part : parts) count += part.continues ? 0 : 1;
    return count;
  }
};

}  // namespace tensorcall
