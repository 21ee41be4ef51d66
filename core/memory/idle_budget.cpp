#include "core/memory/idle_budget.h"

#include <algorithm>
#include <atomic>

#include <tensorcall/detail/system_limits.h>

namespace tensorcall::core::idle_budget {
namespace {

// Relaxed: neither guards other data.
constinit std::atomic<std::size_t> charged{0};
// Not a local static, whose guard a forked child could find locked.
constinit std::atomic<std::size_t> known_limit{0};

}  // namespace

std::size_t limit() noexcept {
  if (known_limit.load(std::memory_order_relaxed) == 0)
    known_limit.store(std::min(detail::memory_limit() / 16, std::size_t{2} << 30), std::memory_order_relaxed);
  return known_limit.load(std::memory_order_relaxed);
}

bool charge(std::size_t bytes) noexcept {
  if (charged.fetch_add(bytes, std::memory_order_relaxed) + bytes <= limit()) return true;
  refund(bytes);
  return false;
}

void refund(std::size_t bytes) noexcept { charged.fetch_sub(bytes, std::memory_order_relaxed); }

}  // namespace tensorcall::core::idle_budget
