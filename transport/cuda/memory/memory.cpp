#include "transport/cuda/memory/memory.h"

#include <map>
#include <mutex>

namespace tensorcall::transport::cuda {
namespace {

// Relaxed: a tensor is made before it is handed over and dropped after, and what passes it on orders those.
constinit std::atomic<std::uint64_t> hand_over_count{0};

// The number of each stream's latest.
struct HandOvers {
  std::mutex mutex;
  std::map<std::pair<int, Stream>, std::uint64_t> latest;
};

// Never destroyed, since tensors may be dropped while the process exits.
HandOvers& hand_overs() {
  static auto* const kAll = new HandOvers;
  return *kAll;
}

}  // namespace

void Memory::hand_over_to(int index, Stream stream) {
  const std::lock_guard lock(hand_overs().mutex);
  hand_overs().latest[{index, stream}] = hand_over_count.fetch_add(1, std::memory_order_relaxed) + 1;
}

Memory::Memory(Tenancy tenancy)
    : tenancy_(std::move(tenancy)), hand_overs_before_(hand_over_count.load(std::memory_order_relaxed)) {
  last_use_.cover(tenancy_.gpu, tenancy_.stream,
                  core::StreamLifetime::of(tenancy_.gpu.index(), tenancy_.stream));
  last_use_.keep(tenancy_.lease);
}

void Memory::use_on(Stream stream) {
  if (stream == tenancy_.stream) return;
  Fence ready;
  ready.cover(tenancy_.gpu, tenancy_.stream);
  ready.record();
  ready.precede(tenancy_.gpu, stream);
  last_use_.cover(tenancy_.gpu, stream);
}

Memory::~Memory() {
  if (hand_over_count.load(std::memory_order_relaxed) == hand_overs_before_ || lineage_.forked()) return;
  const std::lock_guard lock(hand_overs().mutex);
  for (const auto& [taker, number] : hand_overs().latest) {
    if (taker.first == tenancy_.gpu.index() && number > hand_overs_before_)
      last_use_.cover(tenancy_.gpu, taker.second);
  }
}

}  // namespace tensorcall::transport::cuda
