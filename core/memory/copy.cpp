#include <algorithm>
#include <cstdint>
#include <cstring>

#include <tensorcall/detail/copy.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorcall::detail {

#ifdef __x86_64__

namespace {

constexpr std::size_t kLine = 64;

// `to` starts on a cache line. Taking several pages by turns, as some copies do, is up to nine times slower
// on AMD's Zen 3 when the two ranges lie at about the same place in their pages.
[[gnu::target("avx2")]] void stream_lines(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  for (std::size_t offset = 0; offset < size; offset += kLine) {
    const auto* source = reinterpret_cast<const __m256i*>(from + offset);
    auto* destination = reinterpret_cast<__m256i*>(to + offset);
    const __m256i low = _mm256_loadu_si256(source);
    const __m256i high = _mm256_loadu_si256(source + 1);
    _mm256_stream_si256(destination, low);
    _mm256_stream_si256(destination + 1, high);
  }
  // Streaming stores are weakly ordered, and must land before whatever announces them.
  _mm_sfence();
}

}  // namespace

#endif

void copy_around_cache(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  std::size_t done = 0;
#ifdef __x86_64__
  if (size >= 2 * kLine && __builtin_cpu_supports("avx2")) {
    const std::size_t lead = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    const std::size_t lines = (size - lead) / kLine * kLine;
    std::memcpy(to, from, lead);
    stream_lines(to + lead, from + lead, lines);
    done = lead + lines;
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

}  // namespace tensorcall::detail
