// A frame's parts, seen as the buffers that they arrive in.
#pragma once

#include <cstdint>
#include <span>

#include <tensorcall/frame.h>

namespace tensorcall::transport {

// Calls `visit(parts, size)` for each buffer of the frame.
template <class Visit>
void for_each_buffer(const Frame& frame, Visit visit) {
  for (const Frame::Part* first = frame.parts.begin(); first != frame.parts.end();) {
    const Frame::Part* last = first + 1;
    std::size_t size = first->buffer.size();
    for (; last != frame.parts.end() && last->continues; ++last) size += last->buffer.size();
    visit(std::span(first, last), size);
    first = last;
  }
}

// Whether `give` offered this buffer, and it could arrive as it is.
inline bool is_gift(std::span<const Frame::Part> parts) noexcept {
  const Buffer& buffer = parts.front().buffer;
  return parts.size() == 1 && buffer.storage() != nullptr && buffer.storage()->offered() &&
         reinterpret_cast<std::uintptr_t>(buffer.data()) % Buffer::kAlignment == 0;
}

// Whether `share` made this buffer, and it is all that arrives.
inline bool is_shared(std::span<const Frame::Part> parts) noexcept {
  return parts.size() == 1 && parts.front().buffer.is_shared();
}

}  // namespace tensorcall::transport
