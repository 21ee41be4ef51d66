#include "core/memory/free_list.h"

namespace tensorcall::core {

void FreeList::add(std::size_t start, std::size_t size) {
  auto after = by_start_.lower_bound(start);
  if (after != by_start_.end() && after->first == start + size) {
    size += after->second;
    after = erase(after);
  }
  if (after != by_start_.begin()) {
    if (const auto before = std::prev(after); before->first + before->second == start) {
      start = before->first;
      size += before->second;
      erase(before);
    }
  }
  insert(start, size);
}

std::optional<std::size_t> FreeList::take(std::size_t size) {
  const auto best = by_size_.lower_bound(SizeAndStart(size, 0));
  if (best == by_size_.end()) return std::nullopt;
  const auto [room, start] = *best;
  erase(by_start_.find(start));
  if (room != size) insert(start + size, room - size);
  return start;
}

FreeList::ByStart FreeList::take_all() {
  by_size_.clear();
  total_ = 0;
  return std::exchange(by_start_, {});
}

void FreeList::insert(std::size_t start, std::size_t size) {
  by_start_.emplace(start, size);
  by_size_.emplace(size, start);
  total_ += size;
}

FreeList::ByStart::iterator FreeList::erase(ByStart::iterator range) {
  by_size_.erase({range->second, range->first});
  total_ -= range->second;
  return by_start_.erase(range);
}

}  // namespace tensorcall::core
