// Runs loops with the widest vectors that every recent processor has. They are compiled twice. The build
// forbids fusing operations, so both forms give the same bits, as other processors do.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tensorcall::training {

// For a loop that reads memory in order. The processor's own prefetching stops at the end of each page.
inline void prefetch_ahead(const std::byte* now) noexcept {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie outside the array, which does no harm.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(now) + 2048));
}

#ifdef __x86_64__
template <class Work>
[[gnu::target("avx2"), gnu::flatten]] void with_avx2(Work work) noexcept {
  work();
}
#endif

template <class Work>
void vectorised(Work work) noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return with_avx2(work);
#endif
  work();
}

}  // namespace tensorcall::training
