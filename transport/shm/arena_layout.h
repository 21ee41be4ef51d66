// What the two ends of an arena in shared memory agree on. The sender copies tensors into its pages, and the
// receiver hands those back through a list in the arena itself, so that freeing a tensor sends no message.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/os/system.h"

namespace tensorcall::transport {

// It lies in the file's last page.
struct ArenaTrailer {
  static ArenaTrailer& in(const core::Mapping& mapping) noexcept {
    return *reinterpret_cast<ArenaTrailer*>(mapping.data() + mapping.size() - core::page_size());
  }

  // An entry of the list is the offset of some pages, with one of these. Linked pages have the next entry in
  // their first word. Touching that costs each end a cache miss, which steady traffic is spared.
  static constexpr std::uint64_t kLast = 1;
  static constexpr std::uint64_t kLinked = 2;

  // The entry of the pages that came back last, or 0.
  // Release and acquire: the receiver's last access comes before the sender's next write.
  std::atomic<std::uint64_t> returned;
  // Relaxed, like the next: it guards no other data.
  std::atomic<std::uint64_t> returned_bytes;
  // Not 0 once the receiver wants no more tensors here.
  std::atomic<std::uint64_t> retired;
};

}  // namespace tensorcall::transport
