#include "transport/ucx/outbox.h"

#include <algorithm>

#include <tensorcall/error.h>

#include "transport/parts.h"

namespace tensorcall::transport::ucx {
namespace {

// Below this, copying a range costs less than a rendezvous. It is also the size at which a pack is full.
constexpr std::size_t kSmallestDirect = std::size_t{64} << 10;
// One piece moves while the next is announced. It is also all that a small frame waits for.
constexpr std::size_t kPieceWindow = 2 * kLargestPiece;

static_assert(kSmallestDirect < kSmallestDeviceBytes && kLargestDeviceBytes <= kLargestPiece,
              "a device buffer is one piece, which is not packed");

auto find_held(auto& frames, std::uint64_t ticket) {
  return std::ranges::find(frames, ticket, [](const auto& held) { return held.frame.ticket; });
}

}  // namespace

Buffer describe(const Frame& frame, bool with_buffers) {
  const FrameTable table{frame.head.size(), frame.buffer_count()};
  Buffer payload = Buffer::allocate(sizeof table + table.buffer_count * sizeof(std::uint64_t) +
                                    (with_buffers ? frame.size() : table.head_bytes));
  std::byte* next = payload.data();
  const auto put = [&](const void* data, std::size_t size) {
    next = std::copy_n(static_cast<const std::byte*>(data), size, next);
  };
  put(&table, sizeof table);
  for_each_buffer(frame, [&](auto /*parts*/, std::uint64_t size) { put(&size, sizeof size); });
  put(frame.head.data(), frame.head.size());
  if (with_buffers) {
    for (const Frame::Part& part : frame.parts) put(part.buffer.data(), part.buffer.size());
  }
  return payload;
}

std::span<const std::byte> Outbox::Piece::bytes() const noexcept {
  if (source.empty()) return copy.bytes();
  return {static_cast<const std::byte*>(source.spans()[0].iov_base), source.bytes()};
}

void Outbox::Piece::make_copy() {
  if (source.empty()) return;
  copy = Buffer::allocate(source.bytes());
  if (on_gpu == nullptr) return source.copy_to(copy.data(), copy.size());
  on_gpu->download(copy.bytes(), bytes().data());
  on_gpu = nullptr;
  source.clear();
}

void Outbox::add(Frame frame) {
  std::list<Piece> pieces;
  for (const Frame::Part& part : frame.parts) {
    for (std::span<std::byte> rest = part.buffer.bytes(); !rest.empty();) {
      const std::size_t size = std::min(rest.size(), kLargestPiece);
      const bool is_packed = size < kSmallestDirect;
      if (!is_packed || pieces.empty() || pieces.back().source.bytes() >= kSmallestDirect)
        pieces.emplace_back().is_packed = is_packed;
      pieces.back().source.push(rest.data(), size);
      pieces.back().on_gpu = DeviceBytes::of(part.buffer);
      rest = rest.subspan(size);
    }
  }
  frames_.push_back({std::move(frame), std::move(pieces)});
}

bool Outbox::can_send() const noexcept {
  if (next_ != unacknowledged_.size()) return true;
  return assigned_ - acknowledged_ < kPieceWindow && !frames_.empty() && !frames_.back().unsent.empty();
}

Outbox::Next Outbox::next() {
  if (next_ != unacknowledged_.size()) return {{}, &unacknowledged_[next_++].piece.front()};
  Held& held = *std::ranges::find_if(frames_, [](const Held& each) { return !each.unsent.empty(); });
  Next next{held.end ? Buffer() : describe(held.frame, false), &held.unsent.front()};
  if (next.piece->is_packed || held.is_detaching) next.piece->make_copy();
  Sent& sent = unacknowledged_.emplace_back(Sent{.ticket = held.frame.ticket});
  sent.piece.splice(sent.piece.end(), held.unsent, held.unsent.begin());
  ++next_;
  next.piece->header.position = assigned_;
  held.end = assigned_ += next.piece->bytes().size();
  return next;
}

void Outbox::acknowledge(std::uint64_t piece_bytes) {
  if (piece_bytes <= acknowledged_) return;
  if (piece_bytes > assigned_) throw SerializationError("the peer acknowledged bytes that were never sent");
  acknowledged_ = piece_bytes;
  while (!unacknowledged_.empty() && unacknowledged_.front().piece.front().header.position < piece_bytes) {
    unacknowledged_.pop_front();
    if (next_ != 0) --next_;
  }
  while (!frames_.empty() && frames_.front().unsent.empty() && frames_.front().end <= piece_bytes) {
    finished_.push_back(std::move(frames_.front().frame));
    frames_.pop_front();
  }
}

std::optional<std::uint64_t> Outbox::position_if_on_gpu() const noexcept {
  const auto is_on_gpu = [](const Sent& sent) { return sent.piece.front().on_gpu != nullptr; };
  return std::ranges::any_of(unacknowledged_, is_on_gpu) ? std::optional(acknowledged_) : std::nullopt;
}

void Outbox::take_finished(std::vector<Frame>& finished) {
  std::ranges::move(finished_, std::back_inserter(finished));
  finished_.clear();
}

// It copies from the end, so that the pieces that a worker has may land meanwhile.
bool Outbox::copy_some(std::uint64_t ticket) {
  const auto held = find_held(frames_, ticket);
  if (held == frames_.end()) return false;
  held->is_detaching = true;
  const auto is_borrowed = [](const Piece& piece) { return !piece.source.empty(); };
  Piece* piece = nullptr;
  const auto last = std::find_if(held->unsent.rbegin(), held->unsent.rend(), is_borrowed);
  if (last != held->unsent.rend()) piece = &*last;
  for (std::size_t i = next_; piece == nullptr && i != unacknowledged_.size(); ++i) {
    Sent& sent = unacknowledged_[i];
    if (sent.ticket == ticket && is_borrowed(sent.piece.front())) piece = &sent.piece.front();
  }
  if (piece != nullptr) piece->make_copy();
  return piece != nullptr;
}

bool Outbox::is_lent(std::uint64_t ticket) const noexcept {
  return std::any_of(
      unacknowledged_.begin(), unacknowledged_.begin() + static_cast<std::ptrdiff_t>(next_),
      [&](const Sent& sent) { return sent.ticket == ticket && !sent.piece.front().source.empty(); });
}

std::chrono::nanoseconds Outbox::time_recalled(std::uint64_t ticket) {
  auto& start = find_held(frames_, ticket)->recalled_at;
  const auto now = std::chrono::steady_clock::now();
  if (!start) start = now;
  return now - *start;
}

bool Outbox::can_drop(std::uint64_t ticket) const noexcept {
  const auto held = find_held(frames_, ticket);
  return held != frames_.end() && !held->unsent.empty();
}

std::optional<std::uint64_t> Outbox::cut_off(std::uint64_t ticket) {
  Held& held = *find_held(frames_, ticket);
  held.unsent.clear();
  // No acknowledgement may finish it before `drop`.
  return std::exchange(held.end, UINT64_MAX);
}

Frame Outbox::drop(std::uint64_t ticket) {
  const auto held = find_held(frames_, ticket);
  Frame frame = std::move(held->frame);
  frames_.erase(held);
  return frame;
}

}  // namespace tensorcall::transport::ucx
