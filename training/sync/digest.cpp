#include "training/sync/digest.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "training/random.h"
#include "training/vectorised.h"

namespace tensorcall::training {
namespace {

constexpr std::size_t kWords = kStripe / sizeof(std::int32_t);

// Vectors read one past the last that counts.
constexpr auto kKeys = [] {
  std::array<std::int32_t, kWords + 2> keys{};
  Random random(0, 0);
  for (std::int32_t& key : keys) key = static_cast<std::int32_t>(random.next());
  return keys;
}();

// Adds the words from `first`, which is in bytes, to the end of the stripe.
Digest add_words(Digest sums, std::span<const std::byte> stripe, std::size_t first) noexcept {
  const auto add = [&](std::size_t at, std::size_t size) {
    std::int32_t word = 0;
    std::memcpy(&word, stripe.data() + at, size);
    sums.low += static_cast<std::uint64_t>(std::int64_t{word} * kKeys[at / 4]);
    sums.high += static_cast<std::uint64_t>(std::int64_t{word} * kKeys[at / 4 + 1]);
  };
  for (; first + 4 <= stripe.size(); first += 4) add(first, 4);
  if (first != stripe.size()) add(first, stripe.size() - first);
  return sums;
}

#ifdef __x86_64__
// NOLINTBEGIN(portability-simd-intrinsics): compilers do not find the widening product.
[[gnu::target("avx2")]] __m256i load_vector(const void* from) noexcept {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

[[gnu::target("avx2")]] std::uint64_t sum_of_lanes(__m256i lanes) noexcept {
  std::array<std::uint64_t, 4> each{};
  std::memcpy(each.data(), &lanes, sizeof(lanes));
  return each[0] + each[1] + each[2] + each[3];
}

[[gnu::target("avx2")]] Digest sums_with_avx2(std::span<const std::byte> stripe) noexcept {
  __m256i low = _mm256_setzero_si256();
  __m256i high = low;
  std::size_t at = 0;
#pragma GCC unroll 4
  for (; at + sizeof(__m256i) <= stripe.size(); at += sizeof(__m256i)) {
    prefetch_ahead(stripe.data() + at);
    const __m256i even = load_vector(stripe.data() + at);
    const __m256i odd = _mm256_srli_epi64(even, 32);
    const std::int32_t* const keys = kKeys.data() + at / 4;
    const __m256i middle = load_vector(keys + 1);
    low = _mm256_add_epi64(
        low, _mm256_add_epi64(_mm256_mul_epi32(even, load_vector(keys)), _mm256_mul_epi32(odd, middle)));
    high = _mm256_add_epi64(
        high, _mm256_add_epi64(_mm256_mul_epi32(even, middle), _mm256_mul_epi32(odd, load_vector(keys + 2))));
  }
  return add_words({sum_of_lanes(low), sum_of_lanes(high)}, stripe, at);
}
// NOLINTEND(portability-simd-intrinsics)
#endif

Digest sums_of(std::span<const std::byte> stripe) noexcept {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return sums_with_avx2(stripe);
#endif
  return add_words({}, stripe, 0);
}

template <class Sums>
Digest fold(std::size_t bytes, Sums sums_at) noexcept {
  Digest digest{Random::mix(bytes + 1), Random::mix(~bytes)};
  for (std::size_t at = 0; at < bytes; at += kStripe) {
    const Digest sums = sums_at(at);
    digest = {Random::mix(digest.low + sums.low), Random::mix(digest.high + sums.high)};
  }
  return digest;
}

}  // namespace

Digest digest_of(std::span<const std::byte> bytes) noexcept {
  return fold(bytes.size(), [&](std::size_t at) {
    return sums_of(bytes.subspan(at, std::min(kStripe, bytes.size() - at)));
  });
}

std::span<const std::int32_t> digest_keys() noexcept { return std::span(kKeys).first(kWords + 1); }

Digest digest_of_sums(const std::int64_t* sums, std::size_t bytes) noexcept {
  return fold(bytes, [&](std::size_t at) {
    const std::int64_t* const pair = sums + 2 * (at / kStripe);
    return Digest{static_cast<std::uint64_t>(pair[0]), static_cast<std::uint64_t>(pair[1])};
  });
}

}  // namespace tensorcall::training
