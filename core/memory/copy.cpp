#include "core/memory/copy.h"

#include <algorithm>
#include <cstdint>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorcall::core {

#ifdef __x86_64__

namespace {

constexpr std::size_t kLine = 64;
constexpr std::size_t kPage = 4096;
// The prefetcher follows one stream per page, so several pages at a time keep more loads in flight.
constexpr std::size_t kBlock = 4 * kPage;

// `to` starts on a cache line.
[[gnu::target("avx2")]] void stream_blocks(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  for (std::size_t block = 0; block < size; block += kBlock) {
    for (std::size_t line = block; line < block + kPage; line += kLine) {
      for (std::size_t offset = line; offset < line + kBlock; offset += kPage) {
        const auto* source = reinterpret_cast<const __m256i*>(from + offset);
        auto* destination = reinterpret_cast<__m256i*>(to + offset);
        const __m256i low = _mm256_loadu_si256(source);
        const __m256i high = _mm256_loadu_si256(source + 1);
        _mm256_stream_si256(destination, low);
        _mm256_stream_si256(destination + 1, high);
      }
    }
  }
  // Streaming stores are weakly ordered, and must land before whatever announces them.
  _mm_sfence();
}

}  // namespace

#endif

void copy_around_cache(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  std::size_t done = 0;
#ifdef __x86_64__
  if (size >= kBlock + kLine && __builtin_cpu_supports("avx2")) {
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    const std::size_t blocks = (size - lead) / kBlock * kBlock;
    std::memcpy(to, from, lead);
    stream_blocks(to + lead, from + lead, blocks);
    done = lead + blocks;
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace tensorcall::core
