#include "transport/self/self_connection.h"

#include <algorithm>

#include "transport/parts.h"

namespace tensorcall::transport {
namespace {

// The same bytes. Like a peer, the receiver shares them on only if it asks to.
Buffer unshared(const Buffer& shared) noexcept {
  return {shared.data(), shared.size(), detail::Ref<detail::Storage>::to(*shared.storage()->shared()),
          shared.device()};
}

}  // namespace

bool SelfConnection::send(Frame& frame, bool /*more*/) {
  Frame copy{.head = frame.head};
  bytes_ += frame.head.size();
  for_each_buffer(frame, [&](std::span<const Frame::Part> parts, std::size_t size) {
    if (is_gift(parts) && parts.front().buffer.storage()->take_offer())
      return copy.parts.push_back(parts.front());
    if (is_shared(parts)) return copy.parts.push_back({unshared(parts.front().buffer)});
    copy.parts.push_back({pool_.allocate(size)});
    std::byte* end = copy.parts.back().buffer.data();
    for (const Frame::Part& part : parts) end = std::copy_n(part.buffer.data(), part.buffer.size(), end);
    bytes_ += size;
  });
  frames_.push_back(std::move(copy));
  return true;
}

Connection::Step SelfConnection::receive(Frame& frame, const Intake& /*intake*/) {
  if (frames_.empty()) return Step::idle;
  frame = std::move(frames_.front());
  frames_.pop_front();
  return Step::frame;
}

}  // namespace tensorcall::transport
