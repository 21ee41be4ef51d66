#include "transport/ucx/inbox.h"

#include <algorithm>
#include <cstring>

#include <tensorcall/error.h>

namespace tensorcall::transport::ucx {
namespace {

void require_valid(bool is_valid) {
  if (!is_valid) throw SerializationError("the peer sent a packet that is not of the ucx transport");
}

void read_from(std::span<const std::byte>& rest, void* destination, std::size_t size) {
  require_valid(size <= rest.size());
  std::copy_n(rest.data(), size, static_cast<std::byte*>(destination));
  rest = rest.subspan(size);
}

}  // namespace

void Inbox::add(Arrival arrival) {
  const std::uint64_t position = arrival.packet.header.position;
  if (arrival.packet.header.kind == PacketHeader::Kind::piece) {
    if (position >= landed_) pieces_.try_emplace(position, Piece{.arrival = std::move(arrival)});
    return;
  }
  require_valid(!arrival.rendezvous);
  if (position > records()) early_records_.try_emplace(position, std::move(arrival.packet));
  if (position != records()) return;
  records_.push_back(std::move(arrival.packet));
  while (!early_records_.empty() && early_records_.begin()->first == records())
    records_.push_back(std::move(early_records_.extract(early_records_.begin()).mapped()));
}

bool Inbox::take(Frame& frame, const Intake& intake) {
  while (!records_.empty()) {
    const Packet record = std::move(records_.front());
    records_.pop_front();
    ++next_record_;
    if (record.header.kind == PacketHeader::Kind::ack) continue;
    record_bytes_ += sizeof record.header + record.payload.size();
    if (record.header.kind == PacketHeader::Kind::whole) {
      read_frame(record, frame, intake);
      return true;
    }
    if (record.header.kind == PacketHeader::Kind::abort) {
      abort(record);
    } else {
      require_valid(record.header.kind == PacketHeader::Kind::open);
      read_frame(record, open_.emplace_back().frame, intake);
      open_.back().end = expected_;
    }
  }
  while (!open_.empty() && open_.front().end <= landed_) {
    Open done = std::move(open_.front());
    open_.pop_front();
    destinations_.erase(destinations_.begin(), destinations_.lower_bound(done.end));
    if (done.is_aborted) continue;
    frame = std::move(done.frame);
    return true;
  }
  return false;
}

bool Inbox::has_work() const noexcept {
  if (!records_.empty() || (!open_.empty() && open_.front().end <= landed_)) return true;
  return std::ranges::any_of(pieces_, [&](const auto& entry) {
    const auto& [offset, piece] = entry;
    if (!piece.is_started) return piece.arrival.packet.header.records <= next_record_;
    return offset == landed_ && piece.arrival.rendezvous &&
           piece.arrival.rendezvous->status() != UCS_INPROGRESS;
  });
}

ucs_status_t Inbox::check_pieces() {
  for (auto& [offset, piece] : pieces_) {
    if (!piece.is_started && piece.arrival.packet.header.records <= next_record_) start(offset, piece);
  }
  while (!pieces_.empty()) {
    const auto& [offset, piece] = *pieces_.begin();
    if (offset != landed_ || !piece.is_started) break;
    const ucs_status_t status = piece.arrival.rendezvous ? piece.arrival.rendezvous->status() : UCS_OK;
    if (status == UCS_INPROGRESS) break;
    if (status != UCS_OK) return status;
    require_valid(piece.size() <= expected_ - offset);
    if (piece.bounce.size() != 0) copy_in(offset, piece.bounce.bytes());
    landed_ += piece.size();
    pieces_.erase(pieces_.begin());
  }
  return UCS_OK;
}

std::vector<Buffer> Inbox::forget_pieces() {
  std::vector<Buffer> bounces;
  for (auto& [offset, piece] : std::exchange(pieces_, {})) bounces.push_back(std::move(piece.bounce));
  return bounces;
}

std::optional<std::uint64_t> Inbox::position_if_on_gpu() const noexcept {
  const auto is_on_gpu = [](const auto& each) { return each.second.on_gpu != nullptr; };
  return std::ranges::any_of(destinations_, is_on_gpu) ? std::optional(landed_) : std::nullopt;
}

void Inbox::read_frame(const Packet& record, Frame& frame, const Intake& intake) {
  std::span<const std::byte> rest = record.payload.bytes();
  FrameTable table;
  read_from(rest, &table, sizeof table);
  intake.check(table.head_bytes, table.buffer_count, table.head_bytes);
  require_valid(table.buffer_count <= rest.size() / sizeof(std::uint64_t));
  detail::SmallVector<std::uint64_t, 4> sizes;
  sizes.resize(table.buffer_count);
  read_from(rest, sizes.data(), sizes.size() * sizeof(std::uint64_t));
  std::uint64_t total = table.head_bytes;
  for (const std::uint64_t size : sizes) require_valid(!__builtin_add_overflow(total, size, &total));
  intake.check(table.head_bytes, table.buffer_count, total);
  const bool is_whole = record.header.kind == PacketHeader::Kind::whole;
  require_valid(rest.size() == (is_whole ? total : table.head_bytes));

  frame.head.resize(table.head_bytes);
  read_from(rest, frame.head.data(), frame.head.size());
  frame.parts.reserve(sizes.size());
  for (const std::uint64_t size : sizes) {
    frame.parts.push_back({allocate(frame, size, !is_whole && sizes.size() == 1, intake)});
    const Buffer& buffer = frame.parts.back().buffer;
    if (is_whole) {
      read_from(rest, buffer.data(), size);
    } else if (size != 0) {
      destinations_.emplace(std::exchange(expected_, expected_ + size),
                            Destination{buffer.bytes(), DeviceBytes::of(buffer)});
    }
  }
}

Buffer Inbox::allocate(const Frame& frame, std::size_t size, bool may_be_placed, const Intake& intake) const {
  if (may_be_placed && is_gpu_allowed_ && place_ && size >= kSmallestDeviceBytes) {
    if (Buffer placed = place_(frame.head, size); placed.size() != 0) return placed;
  }
  return intake.allocate(size, Device());
}

// The frame stays until the pieces that were under way have landed in it.
void Inbox::abort(const Packet& record) {
  std::span<const std::byte> rest = record.payload.bytes();
  std::uint64_t end = 0;
  read_from(rest, &end, sizeof end);
  require_valid(!open_.empty() && landed_ <= end && end < expected_);
  require_valid(open_.size() == 1 || open_[open_.size() - 2].end <= end);
  open_.back().is_aborted = true;
  open_.back().end = expected_ = end;
  destinations_.erase(destinations_.lower_bound(end), destinations_.end());
}

// A piece that comes by rendezvous lies in one buffer. Any other may fill several.
void Inbox::start(std::uint64_t offset, Piece& piece) {
  require_valid(piece.size() != 0 && landed_ <= offset && offset <= expected_ &&
                piece.size() <= expected_ - offset);
  piece.is_started = true;
  if (!piece.arrival.rendezvous) return copy_in(offset, piece.arrival.packet.payload.bytes());
  const auto& [begin, destination] = *std::prev(destinations_.upper_bound(offset));
  const std::span<std::byte> room = destination.bytes.subspan(offset - begin);
  require_valid(piece.size() <= room.size());
  if (destination.on_gpu == nullptr)
    return piece.arrival.rendezvous->start(room.data(), UCS_MEMORY_TYPE_HOST);
  if (is_gpu_allowed_) return piece.arrival.rendezvous->start(room.data(), UCS_MEMORY_TYPE_CUDA);
  piece.bounce = Buffer::allocate(piece.size());
  piece.arrival.rendezvous->start(piece.bounce.data(), UCS_MEMORY_TYPE_HOST);
}

void Inbox::copy_in(std::uint64_t offset, std::span<const std::byte> bytes) const {
  for (auto each = std::prev(destinations_.upper_bound(offset)); !bytes.empty(); ++each) {
    const auto& [begin, destination] = *each;
    const std::span<std::byte> room = destination.bytes.subspan(offset - begin);
    const std::span<const std::byte> some = bytes.first(std::min(room.size(), bytes.size()));
    destination.on_gpu != nullptr ? destination.on_gpu->upload(room.data(), some)
                                  : void(std::ranges::copy(some, room.data()));
    bytes = bytes.subspan(some.size());
    offset += some.size();
  }
}

}  // namespace tensorcall::transport::ucx
