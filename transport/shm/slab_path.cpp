#include "transport/shm/slab_path.h"

#include <algorithm>

#include "transport/part_copier.h"

namespace tensorcall::transport {

SlabPath::SlabPath(std::unique_ptr<ShmConnection> ring, std::shared_ptr<SharedMemory> memory)
    : BulkPath(std::move(ring)), ring_(static_cast<ShmConnection&>(*wire_)), memory_(std::move(memory)) {
  ring_.locate_with(std::bind_front(&Importer::take, &importer_));
}

[[gnu::hot]] bool SlabPath::send(Frame& frame, bool more) {
  return !frame.parts.empty() && Placement::applies_to(frame) ? place(frame) : ring_.send(frame, more);
}

bool SlabPath::place(Frame& frame) {
  Placement placement(frame, *arenas_, exporter_);
  bytes_copied_ += placement.bytes_copied_earlier();
  bytes_copied_ += placement.copy(kCopyStep, memory_->copier);
  if (placement.done()) return ring_.send_located(frame, placement.commit());
  copying_.push_back({std::move(frame), std::move(placement)});
  return false;
}

[[gnu::hot]] bool SlabPath::flush(std::vector<Frame>& finished) {
  return has_work() ? copy_on(finished) : ring_.flush(finished);
}

bool SlabPath::copy_on(std::vector<Frame>& finished) {
  for (; !detached_.empty(); detached_.pop_back()) finished.push_back(std::move(detached_.back()));
  if (copying_.empty()) return ring_.flush(finished);
  Placement& placement = copying_.front().placement;
  bytes_copied_ += placement.copy(kCopyStep, memory_->copier);
  if (placement.done()) send_copied(copying_.begin(), finished);
  ring_.flush(finished);
  return true;
}

[[gnu::hot]] Connection::Step SlabPath::receive(Frame& frame, const Intake& intake) {
  const bool has_news = ring_.has_unread() || importer_.has_forgotten() || ring_.channel().closed();
  return has_news ? take_news(frame, intake) : Step::idle;
}

// A frame that is still in the ring may refer to memory that the peer has forgotten.
[[gnu::hot]] Connection::Step SlabPath::take_news(Frame& frame, const Intake& intake) {
  if (importer_.has_forgotten() && !ring_.has_unread()) [[unlikely]]
    importer_.drop_forgotten();
  return ring_.receive(frame, intake);
}

[[gnu::hot]] Connection::Wakeup SlabPath::arm(const Waker& waker) {
  Wakeup wakeup = ring_.arm(waker);
  wakeup.now |= has_work() || importer_.has_forgotten();
  return wakeup;
}

void SlabPath::trim() {
  ring_.trim();
  importer_.trim();
  if (!ring_.has_unwritten() && copying_.empty()) exporter_.trim();
}

Connection::Allocator SlabPath::send_allocator() { return std::bind_front(&SendArenas::allocate, arenas_); }

bool SlabPath::holds(std::uint64_t ticket) const {
  return std::ranges::any_of(copying_,
                             [&](const Copying& copying) { return copying.frame.ticket == ticket; });
}

// What has not gone into an arena is then the ring's to detach.
bool SlabPath::detach_held(std::uint64_t ticket) {
  const auto copying = find(ticket);
  bytes_copied_ += copying->placement.copy(kCopyStep, memory_->copier);
  if (copying->placement.done()) send_copied(copying, detached_);
  return false;
}

bool SlabPath::cancel_held(std::uint64_t ticket, std::vector<Frame>& finished) {
  const auto copying = find(ticket);
  finished.push_back(std::move(copying->frame));
  copying_.erase(copying);
  return true;
}

std::list<SlabPath::Copying>::iterator SlabPath::find(std::uint64_t ticket) {
  return std::ranges::find(copying_, ticket, [](const Copying& copying) { return copying.frame.ticket; });
}

void SlabPath::send_copied(std::list<Copying>::iterator copied, std::vector<Frame>& finished) {
  if (ring_.send_located(copied->frame, copied->placement.commit()))
    finished.push_back(std::move(copied->frame));
  copying_.erase(copied);
}

}  // namespace tensorcall::transport
