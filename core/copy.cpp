#include "core/copy.h"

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
constexpr std::size_t kPages = 4;

void stream_line(std::byte* to, const std::byte* from) noexcept {
  const auto* source = reinterpret_cast<const __m128i*>(from);
  auto* destination = reinterpret_cast<__m128i*>(to);
  const __m128i line[] = {_mm_loadu_si128(source), _mm_loadu_si128(source + 1), _mm_loadu_si128(source + 2),
                          _mm_loadu_si128(source + 3)};
  for (const __m128i& quarter : line) _mm_stream_si128(destination++, quarter);
}

}  // namespace

void copy_around_cache(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  if (size < kPage) {
    std::memcpy(to, from, size);
    return;
  }
  std::size_t done = -reinterpret_cast<std::uintptr_t>(to) % kLine;
  std::memcpy(to, from, done);
  for (; size - done >= kPages * kPage; done += kPages * kPage) {
    for (std::size_t line = done; line < done + kPage; line += kLine) {
      for (std::size_t page = 0; page < kPages * kPage; page += kPage) {
        _mm_prefetch(from + line + page + 2 * kLine, _MM_HINT_T0);
        stream_line(to + line + page, from + line + page);
      }
    }
  }
  for (; size - done >= kLine; done += kLine) stream_line(to + done, from + done);
  // Streaming stores are weakly ordered, and must land before whatever announces them.
  _mm_sfence();
  std::memcpy(to + done, from + done, size - done);
}

#else

void copy_around_cache(std::byte* to, const std::byte* from, std::size_t size) noexcept {
  std::memcpy(to, from, size);
}

#endif

}  // namespace tensorcall::core
