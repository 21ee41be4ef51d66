// What a process uses, as the kernel tells it.
#pragma once

#include "tests/agents/support.h"

namespace tensorcall::test {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

inline constexpr Int kMiB = Int{1} << 20;
inline constexpr const char* kRank = "resources_rank";

struct Usage {
  // Resident bytes, private and shared, but not those of the program's own files.
  Int memory = 0;
  // The most that has been resident, with those.
  Int peak_memory = 0;
  Int threads = 0;
  Int descriptors = 0;

  static Usage of(const Process& process);
};

// Whether no figure has grown by more than `slack` allows. A sanitizer keeps freed memory, so with one,
// memory is not compared.
testing::AssertionResult is_within(const Usage& slack, const Usage& before, const Usage& after);

}  // namespace tensorcall::test
