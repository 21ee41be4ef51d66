#include "transport/lanes/departures.h"

#include <algorithm>

namespace tensorcall::transport::lanes {
namespace {

// Stripes shrink towards a frame's end, so that the lanes finish together.
constexpr std::uint64_t kStripesInRest = 16;
constexpr std::uint64_t kSmallestStripe = std::uint64_t{128} << 10;
constexpr std::uint64_t kLargestStripe = std::uint64_t{1} << 20;

}  // namespace

// Calls `visit(offset, bytes, continues)` for the frame's own memory in that range.
template <class Visit>
void Departures::Departure::for_each_piece(std::uint64_t offset, std::uint64_t end, Visit visit) const {
  for (auto piece = std::ranges::upper_bound(pieces, offset, {}, &Piece::end); offset != end; ++piece) {
    const auto bytes = piece->bytes.last(piece->end - offset).first(std::min(piece->end, end) - offset);
    visit(offset, bytes, piece->continues);
    offset += bytes.size();
  }
}

void Departures::add(std::uint64_t id, const Frame& frame) {
  Departure departure;
  bool continues = false;
  for (const Frame::Part& part : frame.parts) {
    continues = continues && part.continues;
    if (part.buffer.size() == 0) continue;
    departure.pieces.push_back({departure.size += part.buffer.size(), part.buffer.bytes(), continues});
    continues = true;
  }
  const std::lock_guard lock(mutex_);
  departures_.emplace(id, std::move(departure));
}

void Departures::release(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  departures_.at(id).is_released = true;
}

// It copies from the end, and so meets the stripes, which go on from the start.
bool Departures::copy_some(std::uint64_t id) {
  std::unique_lock lock(mutex_);
  Departure& departure = departures_.at(id);
  const std::uint64_t end = departure.size - departure.copied;
  if (end <= departure.taken) return true;
  const std::uint64_t start = end - std::min(end - departure.taken, kLargestStripe);
  if (departure.copied == 0) departure.copy = Buffer::allocate(end - departure.taken);
  lock.unlock();
  std::byte* const copys_end = departure.copy.data() + departure.copy.size();
  departure.for_each_piece(start, end, [&](std::uint64_t offset, std::span<const std::byte> bytes, bool) {
    std::ranges::copy(bytes, copys_end - (departure.size - offset));
  });
  lock.lock();
  departure.copied = departure.size - start;
  return start <= departure.taken;
}

std::uint64_t Departures::drop(std::uint64_t id) {
  const std::lock_guard lock(mutex_);
  const Departure& departure = departures_.at(id);
  const std::uint64_t unsent = departure.size - departure.taken;
  if (unsent != 0) departures_.erase(id);
  return unsent;
}

std::vector<std::uint64_t> Departures::take_written() {
  const std::lock_guard lock(mutex_);
  for (const std::uint64_t id : written_) departures_.erase(id);
  return std::exchange(written_, {});
}

bool Departures::has_stripe() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(departures_, [](const auto& each) { return each.second.unsent() != 0; });
}

// The oldest frame and the shortest take turns, so that none starves and a megabyte does not wait for a
// gigabyte.
Departures::Table::iterator Departures::next() {
  favours_oldest_ = !favours_oldest_;
  auto chosen = departures_.end();
  for (auto each = departures_.begin(); each != departures_.end(); ++each) {
    if (each->second.unsent() == 0) continue;
    if (favours_oldest_) return each;
    if (chosen == departures_.end() || each->second.unsent() < chosen->second.unsent()) chosen = each;
  }
  return chosen;
}

std::optional<Stripe> Departures::take_stripe() {
  const std::lock_guard lock(mutex_);
  const auto chosen = next();
  if (chosen == departures_.end()) return std::nullopt;
  Departure& departure = chosen->second;
  const std::uint64_t rest = departure.unsent();
  const std::uint64_t size =
      std::min(rest, std::clamp(rest / kStripesInRest, kSmallestStripe, kLargestStripe));
  Stripe stripe{
      {.type = Message::Type::stripe, .id = chosen->first, .offset = departure.taken, .size = size}};
  departure.taken += size;
  const auto add_part = [&](std::uint64_t offset, std::span<const std::byte> bytes, bool continues) {
    stripe.bytes.parts.push_back(
        {rest <= departure.copied
             ? departure.copy.slice(departure.copy.size() - (departure.size - offset), bytes.size())
             : Buffer::view(bytes.data(), bytes.size()),
         continues && !stripe.bytes.parts.empty()});
  };
  departure.for_each_piece(stripe.message.offset, departure.taken, add_part);
  return stripe;
}

bool Departures::on_written(const Message& stripe) {
  const std::lock_guard lock(mutex_);
  const auto found = departures_.find(stripe.id);
  if (found == departures_.end() || (found->second.written += stripe.size) != found->second.size)
    return false;
  written_.push_back(stripe.id);
  return true;
}

}  // namespace tensorcall::transport::lanes
