#include "training/sync/encodings.h"

#include <zstd.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include <fmt/core.h>

#include "training/floats.h"

namespace tensorcall::training {
namespace {

using Floats = std::span<float>;
using Raw = std::span<const std::byte>;

// Weights have few repeats to find, and the entropy coder is the same at every level.
constexpr int kZstdLevel = 1;
// Elements that share an int8 scale.
constexpr std::size_t kBlock = 256;
// A gap of four bytes, and a bfloat16.
constexpr std::size_t kPick = 6;
// Biases and a norm's statistics cost little, and a variance that is rounded may turn negative.
constexpr std::int64_t kLongestExactVector = 2048;

[[noreturn]] void malformed() { throw SerializationError("a tensor of the model arrived malformed"); }

// Compresses the first bytes of all records, then the second bytes, and so on. Their statistics differ
// widely: the low bytes of a difference are noise, and the high ones nearly all zero.
Bytes pack(Raw records, std::size_t width) {
  const std::size_t count = records.size() / width;
  const Buffer plane = Buffer::allocate(count);
  const Buffer packed = Buffer::allocate(width * ZSTD_compressBound(count));
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), &ZSTD_freeCCtx);
  if (!context) throw std::bad_alloc();
  std::size_t size = 0;
  for (std::size_t column = 0; column != width; ++column) {
    std::byte* const bytes = plane.data();
    for (std::size_t i = 0; i != count; ++i) bytes[i] = records[i * width + column];
    const std::size_t added = ZSTD_compressCCtx(context.get(), packed.data() + size, packed.size() - size,
                                                bytes, count, kZstdLevel);
    if (ZSTD_isError(added) != 0) throw Error(fmt::format("zstd failed: {}", ZSTD_getErrorName(added)));
    size += added;
  }
  return Bytes(Raw(packed.data(), size));
}

Buffer unpack(const Bytes& packed, std::size_t width, std::size_t least, std::size_t most) {
  const Buffer planes = Buffer::allocate(most * width);
  const std::size_t size = ZSTD_decompress(planes.data(), planes.size(), packed.data(), packed.size());
  if (ZSTD_isError(size) != 0 || size % width != 0 || size < least * width) malformed();
  const std::size_t count = size / width;
  Buffer records = Buffer::allocate(size);
  std::byte* const out = records.data();
  for (std::size_t column = 0; column != width; ++column) {
    const std::byte* const plane = planes.data() + column * count;
    for (std::size_t i = 0; i != count; ++i) out[i * width + column] = plane[i];
  }
  return records;
}

// Floats that are close have bits that are close as integers.
template <class F>
auto with_word(DType dtype, F function) {
  const std::size_t size = element_size(dtype);
  if (size == 1) return function(std::uint8_t());
  if (size == 2) return function(std::uint16_t());
  if (size == 4 || dtype == DType::complex64) return function(std::uint32_t());
  return function(std::uint64_t());
}

// The sign goes to the lowest bit, so that a small step down has high bytes of zero too.
template <class Word>
Word zigzag(Word difference) noexcept {
  return (difference << 1) ^ -(difference >> (8 * sizeof(Word) - 1));
}

template <class Word>
Word unzigzag(Word code) noexcept {
  return (code >> 1) ^ -(code & 1);
}

Bytes apply_delta(const Form& form, const Bytes& base, const Bytes& delta) {
  return with_word(form.dtype, [&]<class Word>(Word /*zero*/) {
    const std::size_t count = base.size() / sizeof(Word);
    Buffer words = unpack(delta, sizeof(Word), count, count);
    std::byte* const out = words.data();
    const std::byte* const old = base.data();
    for (std::size_t i = 0; i != count; ++i)
      set_element<Word>(out, i, element<Word>(old, i) + unzigzag(element<Word>(out, i)));
    return Bytes(std::move(words));
  });
}

Bytes round_to_bfloat16(Floats differences) {
  const Buffer halves = Buffer::allocate(2 * differences.size());
  narrow(differences, DType::bfloat16, halves.data());
  return pack(halves.bytes(), 2);
}

void add_bfloat16(const Bytes& packed, Floats values) {
  const Buffer halves = unpack(packed, 2, values.size(), values.size());
  for (std::size_t i = 0; i != values.size(); ++i)
    values[i] += from_bfloat16(element<std::uint16_t>(halves.data(), i));
}

std::size_t size_in_int8(std::size_t count) noexcept {
  return count + (count + kBlock - 1) / kBlock * sizeof(float);
}

Bytes round_to_int8(Floats differences) {
  const Buffer body = Buffer::allocate(size_in_int8(differences.size()));
  std::byte* const steps = body.data();
  for (std::size_t first = 0; first < differences.size(); first += kBlock) {
    const Floats block = differences.subspan(first, std::min(kBlock, differences.size() - first));
    float largest = 0;
    for (const float each : block) largest = std::max(largest, std::abs(each));
    const float scale = std::max(largest / 127, std::numeric_limits<float>::min());
    set_element(steps + differences.size(), first / kBlock, scale);
    for (std::size_t i = 0; i != block.size(); ++i)
      set_element(steps, first + i,
                  static_cast<std::int8_t>(block[i] / scale + std::copysign(0.5f, block[i])));
  }
  return pack(body.bytes(), 1);
}

void add_int8(const Bytes& packed, Floats values) {
  const Buffer body = unpack(packed, 1, size_in_int8(values.size()), size_in_int8(values.size()));
  for (std::size_t i = 0; i != values.size(); ++i) {
    values[i] += element<float>(body.data() + values.size(), i / kBlock) *
                 static_cast<float>(element<std::int8_t>(body.data(), i));
  }
}

// Leaves what was not sent in `differences`.
Bytes pick_largest(Floats differences, double share) {
  const auto count = static_cast<std::size_t>(std::ceil(share * static_cast<double>(differences.size())));
  std::vector<float> sizes(differences.size());
  std::ranges::transform(differences, sizes.begin(), [](float each) { return std::abs(each); });
  const auto last = sizes.begin() + static_cast<std::ptrdiff_t>(count - 1);
  std::ranges::nth_element(sizes, last, std::greater());
  const float least = *last;
  std::ptrdiff_t ties = least == 0 ? 0 : std::count(sizes.begin(), last + 1, least);

  const Buffer picks = Buffer::allocate(count * kPick);
  std::byte* pick = picks.data();
  for (std::size_t i = 0, next = 0; i != differences.size(); ++i) {
    const float size = std::abs(differences[i]);
    if (size < least || (size == least && ties-- <= 0)) continue;
    const std::uint16_t rounded = to_bfloat16(differences[i]);
    set_element(pick, 0, static_cast<std::uint32_t>(i - next));
    set_element(pick, 2, rounded);
    pick += kPick;
    next = i + 1;
    differences[i] -= from_bfloat16(rounded);
  }
  return pack({picks.data(), pick}, kPick);
}

void add_picks(const Bytes& packed, Floats values) {
  const Buffer picks = unpack(packed, kPick, 0, values.size());
  for (std::size_t at = 0, next = 0; at != picks.size(); at += kPick) {
    next += element<std::uint32_t>(picks.data() + at, 0);
    if (next >= values.size()) malformed();
    values[next++] += from_bfloat16(element<std::uint16_t>(picks.data() + at, 2));
  }
}

bool may_be_rounded(const Form& form) noexcept {
  return fits_float32(form.dtype) && form.numel() <= std::numeric_limits<std::uint32_t>::max() &&
         (form.shape.size() > 1 || form.numel() > kLongestExactVector);
}

}  // namespace

std::optional<EncodedBlock> encode_delta(DType dtype, const Bytes& base, const Bytes& changed) {
  Bytes delta = with_word(dtype, [&]<class Word>(Word /*zero*/) {
    const Buffer codes = Buffer::allocate(base.size());
    std::byte* const out = codes.data();
    const std::byte* const old = base.data();
    const std::byte* const now = changed.data();
    for (std::size_t i = 0, count = base.size() / sizeof(Word); i != count; ++i)
      set_element(out, i, zigzag<Word>(element<Word>(now, i) - element<Word>(old, i)));
    return pack(codes.bytes(), sizeof(Word));
  });
  if (delta.size() >= changed.size()) return std::nullopt;
  return EncodedBlock{Encoding::delta, std::move(delta)};
}

std::optional<EncodedBlock> encode_lossy(const Form& form, const Bytes& base, const Bytes& changed,
                                         const SyncOptions& options, std::vector<float>& unsent) {
  if (options.lossy == Lossy::none || !may_be_rounded(form)) return std::nullopt;
  std::vector<float> differences(form.numel());
  std::vector<float> old(form.numel());
  widen(changed.data(), form.dtype, differences);
  widen(base.data(), form.dtype, old);
  for (std::size_t i = 0; i != old.size(); ++i) differences[i] -= old[i];
  for (std::size_t i = 0; i != unsent.size(); ++i) differences[i] += unsent[i];
  // Not only infinities: rounding must not make one either.
  if (!std::ranges::all_of(differences, [](float each) { return std::abs(each) < 1e38f; }))
    return std::nullopt;

  EncodedBlock encoded = options.lossy == Lossy::bfloat16
                             ? EncodedBlock{Encoding::bfloat16, round_to_bfloat16(differences)}
                         : options.lossy == Lossy::int8
                             ? EncodedBlock{Encoding::int8, round_to_int8(differences)}
                             : EncodedBlock{Encoding::top_k, pick_largest(differences, options.top_k)};
  if (encoded.bytes.size() >= changed.size()) return std::nullopt;
  if (options.lossy == Lossy::top_k) unsent = std::move(differences);
  return encoded;
}

Bytes decode(const Form& form, const Bytes& base, const EncodedBlock& encoded) {
  if (encoded.encoding == Encoding::plain) {
    if (encoded.bytes.size() != form.nbytes()) malformed();
    return encoded.bytes;
  }
  if (base.size() != form.nbytes()) malformed();
  if (encoded.encoding == Encoding::delta) return apply_delta(form, base, encoded.bytes);
  if (!fits_float32(form.dtype) || !is_lossy(encoded.encoding) || encoded.encoding > Encoding::top_k)
    malformed();
  const Tensor sum = Tensor::empty({form.numel()}, DType::float32);
  const Floats values(sum.data<float>(), sum.numel());
  widen(base.data(), form.dtype, values);
  const auto add = encoded.encoding == Encoding::bfloat16 ? &add_bfloat16
                   : encoded.encoding == Encoding::int8   ? &add_int8
                                                          : &add_picks;
  add(encoded.bytes, values);
  return Bytes(sum.buffer());
}

}  // namespace tensorcall::training
