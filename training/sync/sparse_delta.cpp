#include "training/sync/sparse_delta.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "training/vectorised.h"

namespace tensorcall::training {
namespace {

constexpr std::size_t kLine = 64;
constexpr std::size_t kLongestSkip = 255 << 8;

// A byte's position in its block, above the 8 bits in which it differs.
using Flip = std::uint32_t;

// These two write the bits in which a line differs, and return a mask of the bytes that have any.
std::uint64_t differing(const std::byte* a, const std::byte* b, std::uint8_t* bits) noexcept {
  std::uint64_t mask = 0;
  for (std::size_t at = 0; at != kLine; at += 8) {
    std::uint64_t x = 0;
    std::uint64_t y = 0;
    std::memcpy(&x, a + at, 8);
    std::memcpy(&y, b + at, 8);
    x ^= y;
    std::memcpy(bits + at, &x, 8);
    constexpr std::uint64_t kLow = 0x7f7f7f7f7f7f7f7f;
    const std::uint64_t top_bits = (((x & kLow) + kLow) | x) & ~kLow;
    mask |= (top_bits * 0x02040810204081 >> 56) << at;
  }
  return mask;
}

#ifdef __x86_64__
[[gnu::target("avx2")]] std::uint64_t differing_with_avx2(const std::byte* a, const std::byte* b,
                                                          std::uint8_t* bits) noexcept {
  std::uint64_t equal = 0;
  for (std::size_t at = 0; at != kLine; at += sizeof(__m256i)) {
    const __m256i both = _mm256_xor_si256(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(a + at)),
                                          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(b + at)));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(bits + at), both);
    const __m256i same = _mm256_cmpeq_epi8(both, _mm256_setzero_si256());
    equal |= std::uint64_t{static_cast<std::uint32_t>(_mm256_movemask_epi8(same))} << at;
  }
  return ~equal;
}
#endif

// Lists the bytes that differ, and returns how many those are, or more than `most`. It waits for memory most
// of the time, so noting their bits here is free, where reading them again later is not.
template <auto kDiffering>
std::size_t find_flips(const std::byte* a, const std::byte* b, std::size_t size, std::size_t most,
                       Flip* found) noexcept {
  // An empty mask points past the line.
  alignas(kLine) std::array<std::uint8_t, kLine + 1> bits{};
  // A sample spares a block that has changed all over the time to list an eighth of it.
  constexpr std::size_t kSampleEvery = 61 * kLine;
  std::size_t sampled = 0;
  for (std::size_t at = 0; at + kLine <= size; at += kSampleEvery)
    sampled += std::popcount(kDiffering(a + at, b + at, bits.data()));
  if (sampled > 2 * (most / 61 + 2 * kLine)) return size;

  std::size_t count = 0;
  std::uint32_t at = 0;
  for (; at + kLine <= size && count <= most; at += kLine) {
    prefetch_ahead(a + at);
    prefetch_ahead(b + at);
    std::uint64_t mask = kDiffering(a + at, b + at, bits.data());
    Flip* next = found + count;
    count += std::popcount(mask);
    // Four are written whether they exist or not, since a branch for each would be mispredicted.
    do {
      for (int i = 0; i != 4; ++i, mask &= mask - 1) {
        const unsigned byte = std::countr_zero(mask);
        *next++ = (at + byte) << 8 | bits[byte];
      }
    } while (mask != 0);
  }
  for (; at != size && count <= most; ++at) {
    if (a[at] != b[at]) found[count++] = at << 8 | static_cast<Flip>(a[at] ^ b[at]);
  }
  return count;
}

#ifdef __x86_64__
[[gnu::target("avx2,bmi,popcnt"), gnu::flatten]] std::size_t find_flips_with_avx2(
    const std::byte* a, const std::byte* b, std::size_t size, std::size_t most, Flip* found) noexcept {
  return find_flips<differing_with_avx2>(a, b, size, most, found);
}

// For four flips that hold gaps in place of positions, by the mask of those whose gap needs a skip: which of
// their bytes make up their pairs.
constexpr auto kPairsOfFour = [] {
  constexpr std::uint8_t kZero = 0x80;
  std::array<std::array<std::uint8_t, 16>, 16> shuffles{};
  for (unsigned mask = 0; mask != 16; ++mask) {
    std::uint8_t* next = shuffles[mask].data();
    for (unsigned flip = 0; flip != 4; ++flip) {
      if ((mask >> flip & 1) != 0) {
        *next++ = 4 * flip + 2;
        *next++ = kZero;
      }
      *next++ = 4 * flip + 1;
      *next++ = 4 * flip;
    }
  }
  return shuffles;
}();
#endif

class PairWriter {
 public:
  PairWriter(std::vector<std::uint8_t>& memory, std::size_t most_pairs) {
    if (memory.size() < 2 * most_pairs) memory.resize(2 * most_pairs);
    first_ = next_ = memory.data();
  }
  // Each may need a skip.
  static std::size_t pairs_for(std::size_t flips) noexcept {
    return 2 * flips + Chunks::kMostBytes / kLongestSkip + 2;
  }

  void add(std::size_t position, std::uint8_t bits) noexcept {
    std::size_t gap = position - std::exchange(position_, position);
    for (; gap > kLongestSkip; gap -= kLongestSkip) put(kLongestSkip >> 8, 0, 1);
    // It counts if the gap is over 255. As a comparison, that would become a branch.
    put(gap >> 8, 0, (gap + 0xff00) >> 16);
    put(gap, bits, 1);
  }
#ifdef __x86_64__
  // NOLINTBEGIN(portability-simd-intrinsics): compilers do not find the shuffle.
  // Adds the first of the flips four at a time, until a gap needs several skips. Returns the rest. The word
  // before them must hold the position that was added last.
  [[gnu::target("avx2,popcnt")]] std::span<const Flip> add_with_avx2(std::span<const Flip> flips) noexcept {
    std::uint8_t* next = next_;
    for (; flips.size() >= 4 && flips[3] - flips.data()[-1] < (kLongestSkip - 1) << 8;
         flips = flips.subspan(4)) {
      const __m128i before = _mm_loadu_si128(reinterpret_cast<const __m128i*>(flips.data() - 1));
      const __m128i gaps = _mm_sub_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(flips.data())),
                                         _mm_andnot_si128(_mm_set1_epi32(0xff), before));
      const unsigned skips = _mm_movemask_ps(_mm_castsi128_ps(_mm_cmpgt_epi32(gaps, _mm_set1_epi32(0xffff))));
      const __m128i shuffle = _mm_loadu_si128(reinterpret_cast<const __m128i*>(kPairsOfFour[skips].data()));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(next), _mm_shuffle_epi8(gaps, shuffle));
      next += 2 * (4 + std::popcount(skips));
    }
    next_ = next;
    position_ = flips.data()[-1] >> 8;
    return flips;
  }
  // NOLINTEND(portability-simd-intrinsics)
#endif
  void start_over() noexcept { put(0, 0, std::exchange(position_, 0) != 0 ? 1 : 0); }
  // Adds a whole delta. Only another whole one may follow it.
  void append(const Bytes& delta) noexcept {
    put(0, 0, next_ != first_ ? 1 : 0);
    next_ = std::copy_n(reinterpret_cast<const std::uint8_t*>(delta.data()), delta.size(), next_);
  }
  Bytes finish() const { return first_ == next_ ? Bytes() : Bytes(std::as_bytes(std::span(first_, next_))); }

 private:
  void put(std::size_t gap, std::uint8_t bits, std::size_t count) noexcept {
    next_[0] = static_cast<std::uint8_t>(gap);
    next_[1] = bits;
    next_ += 2 * count;
  }

  std::uint8_t* first_;
  std::uint8_t* next_;
  std::size_t position_ = 0;
};

}  // namespace

std::optional<Bytes> SparseEncoder::compare(std::span<const std::byte> before,
                                            std::span<const std::byte> after) {
  const std::size_t most = most_flips(before.size());
  if (flips_.size() < most + 2 * kLine) flips_.resize(most + 2 * kLine);
  // The word before them stays 0, which is where the first gap starts.
  Flip* const found = flips_.data() + 1;
  auto* find = &find_flips<differing>;
#ifdef __x86_64__
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi");
  if (has_avx2) find = &find_flips_with_avx2;
#endif
  const std::size_t count = find(before.data(), after.data(), before.size(), most, found);
  if (count > most) return std::nullopt;
  PairWriter writer(pairs_, PairWriter::pairs_for(count));
  std::span<const Flip> rest(found, count);
#ifdef __x86_64__
  if (has_avx2) rest = writer.add_with_avx2(rest);
#endif
  for (const Flip flip : rest) writer.add(flip >> 8, static_cast<std::uint8_t>(flip));
  return writer.finish();
}

Bytes SparseEncoder::encode(std::span<const std::int64_t> positions, const std::uint8_t* bits,
                            std::int64_t origin) {
  PairWriter writer(pairs_, PairWriter::pairs_for(positions.size()));
  for (const std::int64_t position : positions) writer.add(position - origin, *bits++);
  return writer.finish();
}

Bytes SparseEncoder::restrict(std::span<const Bytes> deltas, const Shape& chunk, const Box& box,
                              std::size_t element_size) {
  std::size_t most_pairs = 0;
  for (const Bytes& delta : deltas) most_pairs += PairWriter::pairs_for(delta.size() / 2);
  PairWriter writer(pairs_, most_pairs);
  if (box.extent == chunk) {
    for (const Bytes& delta : deltas) writer.append(delta);
    return writer.finish();
  }
  std::vector<std::size_t> starts;
  std::size_t run_size = 0;
  for_each_run(box, row_major_strides(chunk), element_size, [&](std::int64_t offset, std::size_t size) {
    starts.push_back(offset);
    run_size = size;
  });
  for (const Bytes& delta : deltas) {
    writer.start_over();
    std::size_t run = 0;
    for_each_flip(delta, Chunks::kMostBytes, [&](std::size_t position, std::uint8_t bits) {
      while (run != starts.size() && position >= starts[run] + run_size) ++run;
      if (bits != 0 && run != starts.size() && position >= starts[run])
        writer.add(run * run_size + position - starts[run], bits);
    });
  }
  return writer.finish();
}

}  // namespace tensorcall::training
