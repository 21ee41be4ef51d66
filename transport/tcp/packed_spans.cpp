#include "transport/tcp/packed_spans.h"

#include <algorithm>
#include <climits>
#include <cstring>

namespace tensorcall::transport {
namespace {

constexpr std::size_t kLongestPacked = 512;
constexpr std::size_t kFewestPacked = 16;
// Each range is likely to miss the cache.
constexpr std::size_t kRangesPrefetched = 8;

bool is_packed(const iovec& span) noexcept { return span.iov_len <= kLongestPacked; }

std::span<const iovec> for_one_call(std::span<const iovec> spans) noexcept {
  return spans.first(std::min<std::size_t>(spans.size(), IOV_MAX));
}

}  // namespace

std::span<const iovec> PackedSpans::for_writing(std::span<const iovec> spans) {
  spans = for_one_call(spans);
  const std::span<const iovec> stand_ins = for_reading(spans);
  if (packed_.empty()) return stand_ins;
  std::byte* next = room_.data();
  for (std::size_t i = 0; i != spans.size(); ++i) {
    if (i + kRangesPrefetched < spans.size()) __builtin_prefetch(spans[i + kRangesPrefetched].iov_base);
    if (!is_packed(spans[i])) continue;
    std::memcpy(next, spans[i].iov_base, spans[i].iov_len);
    next += spans[i].iov_len;
  }
  return stand_ins;
}

std::span<const iovec> PackedSpans::for_reading(std::span<const iovec> spans) {
  spans = for_one_call(spans);
  packed_.clear();
  const auto count = static_cast<std::size_t>(std::ranges::count_if(spans, is_packed));
  if (count < kFewestPacked) return spans;

  if (room_.size() < count * kLongestPacked) room_ = Buffer::allocate(count * kLongestPacked);
  std::byte* next = room_.data();
  bool continues = false;
  for (const iovec& span : spans) {
    if (is_packed(span)) {
      if (!continues) packed_.push_back({next, 0});
      packed_.back().iov_len += span.iov_len;
      next += span.iov_len;
    } else {
      packed_.push_back(span);
    }
    continues = is_packed(span);
  }
  return packed_;
}

void PackedSpans::scatter(std::span<const iovec> spans, std::size_t size) const noexcept {
  if (packed_.empty()) return;
  const std::byte* next = room_.data();
  for (auto span = spans.begin(); size != 0; ++span) {
    const std::size_t filled = std::min(size, span->iov_len);
    size -= filled;
    if (!is_packed(*span)) continue;
    std::memcpy(span->iov_base, next, filled);
    next += filled;
  }
}

}  // namespace tensorcall::transport
