#include "transport/tensorpipe/unacked_frames.h"

#include <algorithm>

namespace tensorcall::transport::pipes {

void UnackedFrames::send_small(const Frame& frame, Pipe& pipe, Counts received) {
  tp::Message message = Packer(frame).next(received);
  small_.push_back(message.metadata);
  pipe.write(std::move(message));
}

void UnackedFrames::hold_large(Frame frame) { large_.push_back({std::move(frame)}); }

void UnackedFrames::feed(Pipe& pipe, Counts received) {
  if (written_ == large_.size()) return;
  auto next = std::next(large_.begin(), static_cast<std::ptrdiff_t>(written_));
  while (next != large_.end() && !next->is_being_copied && pipe.has_room()) {
    if (!next->packer) next->packer.emplace(next->frame);
    pipe.write(next->packer->next(received));
    if (!next->is_written()) continue;
    ++next;
    ++written_;
  }
}

// Counts come both by pipe and by line, so they may be old.
void UnackedFrames::acknowledge(Counts arrived) {
  if (arrived.small > sent().small || arrived.large > sent().large)
    throw SerializationError("the peer has acknowledged frames that were not sent");
  for (; acknowledged_.small < arrived.small; ++acknowledged_.small) small_.pop_front();
  for (; acknowledged_.large < arrived.large; ++acknowledged_.large, --written_) {
    finished_.push_back(std::move(large_.front().frame));
    large_.pop_front();
  }
}

void UnackedFrames::hand_back(std::vector<Frame>& finished) {
  std::ranges::move(finished_, std::back_inserter(finished));
  finished_.clear();
}

Counts UnackedFrames::sent() const noexcept {
  return {acknowledged_.small + small_.size(), acknowledged_.large + written_};
}

bool UnackedFrames::holds(std::uint64_t ticket) const {
  return std::ranges::any_of(large_, [&](const Large& held) { return held.frame.ticket == ticket; });
}

bool UnackedFrames::has_begun(std::uint64_t ticket) {
  const Large& held = *find(ticket);
  return held.packer && !held.is_detached;
}

bool UnackedFrames::detach_some(std::uint64_t ticket) {
  Large& held = *find(ticket);
  held.is_detached = held.copier.step(held.frame.parts, [](const Buffer&) { return true; });
  held.is_being_copied = !held.is_detached;
  return held.is_detached;
}

bool UnackedFrames::withdraw(std::uint64_t ticket, std::vector<Frame>& finished) {
  const auto held = find(ticket);
  if (held->is_written() || (held->is_detached && held->packer)) return false;
  finished.push_back(std::move(held->frame));
  large_.erase(held);
  return true;
}

std::vector<Frame> UnackedFrames::rewind() {
  std::vector<Frame> lost;
  for (std::string& metadata : std::exchange(small_, {})) lost.push_back(unpack_small(std::move(metadata)));
  for (auto held = large_.begin(); held != large_.end();) {
    const bool is_given_up = held->packer && std::exchange(held->has_started_over, true);
    held->packer.reset();
    if (is_given_up) lost.push_back(std::move(held->frame));
    held = is_given_up ? large_.erase(held) : std::next(held);
  }
  written_ = 0;
  acknowledged_ = {};
  return lost;
}

std::vector<Frame> UnackedFrames::release() {
  std::vector<Frame> frames;
  for (Large& held : std::exchange(large_, {})) frames.push_back(std::move(held.frame));
  return frames;
}

std::list<UnackedFrames::Large>::iterator UnackedFrames::find(std::uint64_t ticket) {
  return std::ranges::find(large_, ticket, [](const Large& held) { return held.frame.ticket; });
}

}  // namespace tensorcall::transport::pipes
