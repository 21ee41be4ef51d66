#include "core/fork.h"

#include <pthread.h>

#include <tensorcall/error.h>

namespace tensorcall::core {

constinit std::atomic<std::uint32_t> Lineage::forks_{0};

Lineage::Lineage() : born_(forks_.load(std::memory_order_relaxed)) {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork(nullptr, nullptr, [] { forks_.fetch_add(1, std::memory_order_relaxed); });
}

void Lineage::throw_forked() {
  throw UsageError(
      "an agent cannot be used in a forked child, such as a DataLoader worker: it belongs to the process "
      "that "
      "created it. Make the call in the parent and pass the result on, or create a new agent in the child");
}

}  // namespace tensorcall::core
