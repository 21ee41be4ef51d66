#include "transport/self/self_connection.h"

#include <algorithm>

#include "transport/part_copier.h"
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
  Copying copying{.copy = {.head = frame.head}};
  Frame& copy = copying.copy;
  bytes_ += frame.head.size();
  for_each_buffer(frame, [&](std::span<const Frame::Part> parts, std::size_t size) {
    if (is_gift(parts) && parts.front().buffer.storage()->take_offer())
      return copy.parts.push_back(parts.front());
    if (is_shared(parts)) return copy.parts.push_back({unshared(parts.front().buffer)});
    copy.parts.push_back({pool_.allocate(size)});
    std::byte* end = copy.parts.back().buffer.data();
    for (const Frame::Part& part : parts) end = copying.copies.add(part.buffer.bytes(), end);
    bytes_ += size;
  });
  if (step(copying)) return true;
  copying.original = std::move(frame);
  held_.push_back(std::move(copying));
  return false;
}

bool SelfConnection::flush(std::vector<Frame>& finished) {
  if (held_.empty()) return false;
  if (Copying& first = held_.front(); first.copies.done() || step(first)) {
    finished.push_back(std::move(first.original));
    held_.pop_front();
  }
  return true;
}

void SelfConnection::detach(std::uint64_t ticket) {
  while (!detach_some(ticket)) {
  }
}

bool SelfConnection::detach_some(std::uint64_t ticket) {
  const auto copying = find(ticket);
  return copying == held_.end() || copying->copies.done() || step(*copying);
}

bool SelfConnection::cancel(std::uint64_t ticket, std::vector<Frame>& finished) {
  const auto copying = find(ticket);
  if (copying == held_.end() || copying->copies.done()) return false;
  finished.push_back(std::move(copying->original));
  held_.erase(copying);
  return true;
}

bool SelfConnection::step(Copying& copying) {
  copying.copies.run(kCopyStep, copier_);
  if (copying.copies.done()) frames_.push_back(std::move(copying.copy));
  return copying.copies.done();
}

std::list<SelfConnection::Copying>::iterator SelfConnection::find(std::uint64_t ticket) {
  return std::ranges::find(held_, ticket, [](const Copying& copying) { return copying.original.ticket; });
}

Connection::Step SelfConnection::receive(Frame& frame, const Intake& /*intake*/) {
  if (frames_.empty()) return Step::idle;
  frame = std::move(frames_.front());
  frames_.pop_front();
  return Step::frame;
}

}  // namespace tensorcall::transport
