// For the peers that carry bytes in a std::string.
#pragma once

#include <malloc.h>

#include <limits>
#include <span>
#include <string>

#include "cli/bench/echo.h"

namespace tensorcall::bench {

inline ByteSpan bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }
inline ConstByteSpan bytes_of(const std::string& text) { return std::as_bytes(std::span(text)); }

// Thrift and gRPC allocate for every message. By default glibc returns large blocks to the kernel, so they
// would pay for fresh pages on every call. Call this before any thread starts.
inline void keep_freed_memory() {
  ::mallopt(M_MMAP_MAX, 0);
  ::mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());
  ::mallopt(M_ARENA_MAX, 1);
}

}  // namespace tensorcall::bench
