#include "transport/cuda/memory/pool.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <thread>

#include <fmt/core.h>

#include "transport/cuda/memory/event_poller.h"

namespace tensorcall::transport::cuda {
namespace {

using namespace std::chrono_literals;

// What PyTorch's kernels are used to.
constexpr std::size_t kAlignment = 512;
// The least that the driver allocates.
constexpr std::size_t kSmallSegment = std::size_t{2} << 20;
// Smaller tensors, such as a loss that the receiver files away, must not keep a large segment alive.
constexpr std::size_t kLargeRange = std::size_t{1} << 20;
// Even so, thousands of them in one message must not take a segment for each few.
constexpr std::size_t kLargestSmallSegment = std::size_t{64} << 20;
// A training step may take a few seconds, and its memory should still be there for the next one.
constexpr Duration kIdleTime = 10s;
constexpr Duration kTimeoutWhenFull = 100ms;
// A tensor that is kept keeps its segment, so an idle one serves only messages of at least this part of its
// size.
constexpr std::size_t kMostOversize = 4;
// What messages leave behind is lost to the program's own allocator, so only a few windows' worth is kept.
constexpr std::size_t kSpareWindows = 4;

// Even an empty tensor gets an address, and so needs no case of its own.
std::size_t padded(std::size_t size) noexcept {
  return core::round_up(std::max<std::size_t>(size, 1), kAlignment);
}

std::uint64_t next_id() noexcept {
  static std::atomic<std::uint64_t> last{0};
  return ++last;
}

}  // namespace

// Each piece costs a round trip, which a faster GPU needs larger ones to hide.
std::size_t window_bytes(const Gpu& gpu) noexcept {
  return std::clamp(std::bit_floor(gpu.total_bytes() / 256), std::size_t{16} << 20, std::size_t{256} << 20);
}

Segment::Segment(Kind kind, std::shared_ptr<Block> block)
    : kind_(std::move(kind)),
      id_(next_id()),
      block_(std::move(block)),
      data_(block_->address(gpu(), Access::write)) {}

Segment::~Segment() {
  for (const auto& callback : on_free_) callback();
}

void Segment::when_freed(std::function<void()> callback) {
  const std::lock_guard lock(mutex_);
  on_free_.push_back(std::move(callback));
}

Range::~Range() {
  if (pool_->release(*segment_, offset_, size_)) free_elsewhere(std::move(segment_));
}

void Range::forsake() const noexcept {
  pool_->retire_if([&](const Segment& segment) { return &segment == segment_.get(); });
}

std::vector<std::shared_ptr<Range>> Pool::allocate(Purpose purpose, std::span<const Wanted> wanted) {
  std::vector<std::shared_ptr<Range>> ranges;
  for (const Need& need : needs_of(purpose, wanted)) {
    if (ranges.emplace_back(allocate_one(need, kTimeoutWhenFull))) continue;
    throw DeviceError(
        fmt::format("cuda:{} is out of memory: {} more bytes are needed. Free some there, as "
                    "torch.cuda.empty_cache() does, or send less at a time",
                    std::get<Gpu*>(need.kind)->index(), need.size));
  }
  return ranges;
}

std::optional<std::vector<std::shared_ptr<Range>>> Pool::allocate_if_room(Purpose purpose,
                                                                          std::span<const Wanted> wanted) {
  if (!has_room_for(wanted)) return std::nullopt;
  std::vector<std::shared_ptr<Range>> ranges;
  for (const Need& need : needs_of(purpose, wanted)) {
    if (!ranges.emplace_back(allocate_one(need, Duration::zero()))) return std::nullopt;
  }
  return ranges;
}

std::optional<std::vector<std::shared_ptr<Range>>> Pool::reuse(Purpose purpose,
                                                               std::span<const Wanted> wanted) {
  std::vector<std::shared_ptr<Range>> ranges;
  for (const Need& need : needs_of(purpose, wanted)) {
    if (!ranges.emplace_back(cut(need, false))) return std::nullopt;
  }
  return ranges;
}

std::size_t Pool::bytes() {
  const std::lock_guard lock(mutex_);
  std::size_t total = 0;
  for (const auto& [key, segment] : segments_) total += segment->block()->size();
  return total;
}

void Pool::trim() {
  const core::Time long_ago = core::Clock::now() - kIdleTime;
  retire_if([&](const Segment& segment) { return is_idle(segment) && segment.last_freed_ < long_ago; });
}

void Pool::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  retire_if([](const Segment&) { return true; });
}

std::vector<Pool::Need> Pool::needs_of(Purpose purpose, std::span<const Wanted> wanted) {
  std::vector<Need> needs(wanted.size());
  std::map<Segment::Kind, std::size_t> from_here;
  for (std::size_t i = wanted.size(); i-- != 0;) {
    const auto [gpu, size] = wanted[i];
    const bool large = size >= kLargeRange;
    const Segment::Kind kind{gpu, purpose, large};
    const std::size_t rest = from_here[kind] += padded(size);
    needs[i] = {kind, padded(size), large ? rest : std::clamp(rest, kSmallSegment, kLargestSmallSegment)};
  }
  return needs;
}

// Asking the driver takes too long for a small message, which can simply try.
bool Pool::has_room_for(std::span<const Wanted> wanted) {
  std::map<Gpu*, std::size_t> totals;
  for (const Wanted& each : wanted) totals[each.gpu] += each.size;
  for (const auto& [gpu, size] : totals) {
    if (size <= window_bytes(*gpu)) continue;
    const std::size_t free = gpu->free_bytes();
    const std::lock_guard lock(mutex_);
    if (size > (free + spare_bytes(*gpu)) / 2) return false;
  }
  return true;
}

std::shared_ptr<Range> Pool::allocate_one(Need need, Duration timeout) {
  if (auto range = cut(need, false)) return range;
  // The new one can do the work of those that are a little too small. Tensors that grow would pile them up.
  retire_if([&](const Segment& segment) {
    const std::size_t size = segment.block_->size();
    return segment.kind_ == need.kind && is_idle(segment) && size < need.size &&
           size * kMostOversize >= need.segment_size;
  });
  if (auto range = grow(need)) return range;
  const Gpu& gpu = *std::get<Gpu*>(need.kind);
  need.segment_size = need.size;
  for (const core::Time give_up = core::after(timeout);;) {
    if (auto range = cut(need, true)) return range;
    retire_if([&](const Segment& segment) { return &segment.gpu() == &gpu && is_idle(segment); });
    if (auto range = grow(need)) return range;
    if (core::Clock::now() >= give_up) return nullptr;
    std::this_thread::sleep_for(1ms);
  }
}

std::shared_ptr<Range> Pool::cut(const Need& need, bool at_any_price) {
  const std::lock_guard lock(mutex_);
  const auto best = gaps_.lower_bound({need.kind, need.size, nullptr, 0});
  if (best == gaps_.end() || std::get<Segment::Kind>(*best) != need.kind) return nullptr;
  const auto [kind, room, segment, offset] = *best;
  if (!at_any_price && is_idle(*segment) && room > kMostOversize * need.segment_size) return nullptr;
  remove_gap(*segment, offset);
  if (room != need.size) add_gap(*segment, offset + need.size, room - need.size);
  return std::make_shared<Range>(shared_from_this(), segments_.at(segment), offset, need.size);
}

std::shared_ptr<Range> Pool::grow(const Need& need) {
  std::shared_ptr<Block> block = std::get<Gpu*>(need.kind)->allocate(need.segment_size);
  if (!block) return nullptr;
  const std::size_t room = block->size();
  const auto segment = std::make_shared<Segment>(need.kind, std::move(block));
  if (const std::lock_guard lock(mutex_); !closed_) {
    segments_.emplace(segment.get(), segment);
    if (room != need.size) add_gap(*segment, need.size, room - need.size);
  }
  return std::make_shared<Range>(shared_from_this(), segment, 0, need.size);
}

bool Pool::release(Segment& segment, std::size_t offset, std::size_t size) noexcept {
  const std::lock_guard lock(mutex_);
  if (!segments_.contains(&segment)) return false;
  if (const auto after = segment.free_.find(offset + size); after != segment.free_.end()) {
    size += after->second;
    remove_gap(segment, after->first);
  }
  if (auto before = segment.free_.lower_bound(offset); before != segment.free_.begin()) {
    if (const auto [start, room] = *--before; start + room == offset) {
      remove_gap(segment, start);
      offset = start;
      size += room;
    }
  }
  add_gap(segment, offset, size);
  segment.last_freed_ = core::coarse_now();
  if (!is_idle(segment) || segment.purpose() == Purpose::lending ||
      spare_bytes(segment.gpu()) <= kSpareWindows * window_bytes(segment.gpu())) {
    return false;
  }
  remove_gap(segment, 0);
  segments_.erase(&segment);
  return true;
}

// Unmapping may wait for the GPU, so the last references go after the lock.
void Pool::retire_if(const std::function<bool(const Segment&)>& is_due) {
  std::vector<std::shared_ptr<Segment>> retired;
  const std::lock_guard lock(mutex_);
  for (const auto& [address, segment] : segments_) {
    if (is_due(*segment)) retired.push_back(segment);
  }
  for (const auto& segment : retired) {
    while (!segment->free_.empty()) remove_gap(*segment, segment->free_.begin()->first);
    segments_.erase(segment.get());
  }
}

bool Pool::is_idle(const Segment& segment) noexcept {
  return !segment.free_.empty() && segment.free_.begin()->second == segment.block_->size();
}

// Of the idle segments that messages have left.
std::size_t Pool::spare_bytes(const Gpu& gpu) const noexcept {
  std::size_t total = 0;
  for (const auto& [key, segment] : segments_) {
    if (&segment->gpu() == &gpu && segment->purpose() != Purpose::lending && is_idle(*segment))
      total += segment->block_->size();
  }
  return total;
}

void Pool::add_gap(Segment& segment, std::size_t offset, std::size_t size) {
  segment.free_.emplace(offset, size);
  gaps_.emplace(segment.kind_, size, &segment, offset);
}

void Pool::remove_gap(Segment& segment, std::size_t offset) {
  gaps_.erase({segment.kind_, segment.free_.extract(offset).mapped(), &segment, offset});
}

}  // namespace tensorcall::transport::cuda
