#include "transport/shm/shared_memory.h"

namespace tensorcall::transport {

std::shared_ptr<SendArenas> SharedMemory::make_arenas() {
  auto arenas = std::make_shared<SendArenas>();
  const std::lock_guard lock(mutex_);
  arenas_.push_back(arenas);
  return arenas;
}

void SharedMemory::trim() {
  allocator.trim();
  slabs.trim();
  const bool is_due = ++trims_ % core::Arena::kSecondsPerTrim == 0;
  for (const auto& arenas : all_arenas()) {
    for (const auto& arena : arenas->list()) arena->collect();
    if (is_due) arenas->trim();
  }
}

SharedMemory::Usage SharedMemory::usage() {
  Usage total{slabs.bytes(), retention->bytes.load(std::memory_order_relaxed)};
  for (const auto& arenas : all_arenas()) {
    for (const auto& arena : arenas->list()) {
      arena->collect();
      const auto [used, idle] = arena->usage();
      total.made += used + idle;
      total.held += arena->unsent_bytes();
    }
  }
  return total;
}

std::vector<std::shared_ptr<SendArenas>> SharedMemory::all_arenas() {
  std::vector<std::shared_ptr<SendArenas>> all;
  const std::lock_guard lock(mutex_);
  std::erase_if(arenas_, [&](const auto& each) { return !all.emplace_back(each.lock()); });
  std::erase(all, nullptr);
  return all;
}

}  // namespace tensorcall::transport
