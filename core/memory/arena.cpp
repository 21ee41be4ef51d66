#include "core/memory/arena.h"

#include <algorithm>

#include "core/memory/idle_budget.h"

namespace tensorcall::core {

Arena::Arena(Mapping mapping, std::size_t capacity, std::size_t page, Backing backing)
    : mapping_(std::move(mapping)),
      capacity_(capacity),
      page_(page),
      backing_(backing),
      is_recent_(capacity / page) {
  fresh_.add(0, capacity);
}

Arena::~Arena() { idle_budget::refund(resident_.total()); }

Pages Arena::take(std::size_t size, Source source) {
  size = round_up(size, page_);
  const std::lock_guard lock(mutex_);
  const auto start = is_closed_ ? std::nullopt : (source == Source::resident ? resident_ : fresh_).take(size);
  if (!start) return {};
  if (source == Source::resident) idle_budget::refund(size);
  return {data() + *start, size};
}

// A forked child may find the lock held for ever, and every mapping is private there.
void Arena::give_back(Pages pages) noexcept {
  if (lineage_.forked()) return free_pages(pages, Backing::anonymous);
  if (const std::lock_guard lock(mutex_); !is_closed_ && idle_budget::charge(pages.size())) {
    const auto start = static_cast<std::size_t>(pages.data() - data());
    std::fill_n(is_recent_.begin() + static_cast<std::ptrdiff_t>(start / page_), pages.size() / page_, true);
    return resident_.add(start, pages.size());
  }
  free(pages);
}

void Arena::trim() {
  std::vector<Pages> stale;
  std::unique_lock lock(mutex_);
  for (const auto& [first, all] : resident_.take_all()) {
    const std::size_t end = first + all;
    for (std::size_t start = first, size = 0; start != end; start += size) {
      const bool is_kept = is_recent_[start / page_] && !is_closed_;
      for (size = page_;
           start + size != end && is_recent_[(start + size) / page_] == is_recent_[start / page_];)
        size += page_;
      is_kept ? resident_.add(start, size) : stale.push_back({data() + start, size});
    }
  }
  is_recent_.assign(is_recent_.size(), false);
  lock.unlock();
  for (const Pages pages : stale) {
    idle_budget::refund(pages.size());
    free(pages);
  }
}

void Arena::close() {
  if (const std::lock_guard lock(mutex_); std::exchange(is_closed_, true)) return;
  trim();
}

Arena::Usage Arena::usage() {
  const std::lock_guard lock(mutex_);
  return {capacity_ - fresh_.total() - resident_.total(), resident_.total()};
}

bool Arena::is_spent() {
  const std::lock_guard lock(mutex_);
  return is_closed_ || fresh_.total() == capacity_;
}

// The kernel takes its time, so the lock is not held meanwhile.
void Arena::free(Pages pages) noexcept {
  free_pages(pages, backing_);
  const std::lock_guard lock(mutex_);
  fresh_.add(static_cast<std::size_t>(pages.data() - data()), pages.size());
}

}  // namespace tensorcall::core
