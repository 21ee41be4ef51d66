#include "transport/lanes/arrivals.h"

#include <algorithm>

#include "transport/parts.h"

namespace tensorcall::transport::lanes {

void BufferChain::add(Buffer buffer) {
  ends_.push_back(size() + buffer.size());
  buffers_.push_back(std::move(buffer));
}

Buffer BufferChain::at(std::uint64_t offset, std::uint64_t size) const {
  const auto end = std::ranges::upper_bound(ends_, offset);
  require_sound(end != ends_.end());
  const Buffer& buffer = buffers_[end - ends_.begin()];
  return buffer.slice(buffer.size() - (*end - offset), std::min(size, *end - offset));
}

Frame announcement_of(std::uint64_t id, const Frame& frame) {
  std::vector<std::uint64_t> sizes;
  for_each_buffer(frame, [&](auto /*parts*/, std::size_t size) { sizes.push_back(size); });
  Frame note = Message{.type = Message::Type::frame, .id = id, .size = sizes.size()}.to_frame();
  note.parts = {{Buffer::copy_of(std::as_bytes(std::span(sizes)))},
                {Buffer::view(frame.head.data(), frame.head.size()), true}};
  return note;
}

void Arrivals::on_announcement(const Frame& note, const Intake& intake) {
  const Message message = Message::of(note);
  require_sound(note.parts.size() == 1 &&
                message.size <= note.parts[0].buffer.size() / sizeof(std::uint64_t));
  const std::span sizes(reinterpret_cast<const std::uint64_t*>(note.parts[0].buffer.data()), message.size);
  const auto head = note.parts[0].buffer.bytes().subspan(sizes.size_bytes());
  std::uint64_t total = head.size();
  for (const std::uint64_t size : sizes) require_sound(!__builtin_add_overflow(total, size, &total));
  intake.check(head.size(), sizes.size(), total);

  const auto destination = std::make_shared<BufferChain>();
  Arrival arrival{.destination = destination, .missing = total - head.size()};
  arrival.frame.head.append(head);
  intake.add_parts(arrival.frame, sizes);
  for (const Frame::Part& part : arrival.frame.parts) destination->add(part.buffer);
  const std::lock_guard lock(mutex_);
  require_sound(arrival.missing != 0 && arrivals_.emplace(message.id, std::move(arrival)).second);
}

// The stripes that had left still need a place to land.
void Arrivals::on_abort(const Message& abort) { account_for(abort); }

bool Arrivals::on_landed(const Message& stripe) { return account_for(stripe); }

bool Arrivals::account_for(const Message& message) {
  const std::lock_guard lock(mutex_);
  const auto found = arrivals_.find(message.id);
  require_sound(found != arrivals_.end() && message.size != 0 && message.size <= found->second.missing);
  Arrival& arrival = found->second;
  arrival.is_aborted = arrival.is_aborted || message.type == Message::Type::abort;
  if ((arrival.missing -= message.size) == 0) ended_.push_back(message.id);
  return arrival.missing == 0;
}

std::shared_ptr<const BufferChain> Arrivals::find(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const auto found = arrivals_.find(id);
  return found != arrivals_.end() ? found->second.destination : nullptr;
}

void Arrivals::take_whole(std::vector<Frame>& frames) {
  const std::lock_guard lock(mutex_);
  for (const std::uint64_t id : std::exchange(ended_, {})) {
    const auto ended = arrivals_.extract(id);
    if (!ended.mapped().is_aborted) frames.push_back(std::move(ended.mapped().frame));
  }
}

bool Arrivals::empty() {
  const std::lock_guard lock(mutex_);
  return arrivals_.empty();
}

}  // namespace tensorcall::transport::lanes
