#include "tests/chaos/parcel.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <stdexcept>
#include <string_view>

namespace chaos {
namespace {

constexpr std::uint64_t kOffsets = 1 << 20;
// So that even an empty body vouches for its label.
constexpr std::uint64_t kSeal = 8;

std::string_view chars_of(const Label& label) {
  return {reinterpret_cast<const char*>(&label), sizeof label};
}

std::string_view chars_of(const tc::Value& part) {
  if (part.kind() == tc::Value::Kind::bytes)
    return {reinterpret_cast<const char*>(part.bytes().data()), part.bytes().size()};
  const auto tensor = part.as<tc::Tensor>();
  return {static_cast<const char*>(tensor.data()), tensor.nbytes()};
}

const std::vector<std::uint64_t> kNoise = [] {
  std::vector<std::uint64_t> words((kOffsets + kMaxBody + kSeal) / sizeof(std::uint64_t));
  std::generate(words.data(), words.data() + words.size(), std::mt19937_64());
  return words;
}();

std::string_view body_for(const Label& label) {
  const std::size_t offset = std::hash<std::string_view>()(chars_of(label)) % kOffsets;
  return {reinterpret_cast<const char*>(kNoise.data()) + offset, label.bytes + kSeal};
}

template <class MakeBytes, class MakeTensor>
tc::Value pack(std::string_view whole, tc::Mode mode, MakeBytes bytes, MakeTensor tensor) {
  const std::string_view label = whole.substr(0, sizeof(Label));
  const std::string_view body = whole.substr(sizeof(Label));
  if (mode == tc::Mode::payload_only) return bytes(whole);
  if (mode == tc::Mode::tensor_zip) return tc::Value::list({tensor(label), tensor(body)});
  return tc::Value::tuple({bytes(label), tensor(body)});
}

tc::Tensor view_of(std::string_view chars) {
  return tc::Tensor::view(reinterpret_cast<const std::uint8_t*>(chars.data()), {chars.size()});
}

}  // namespace

Parcel::Parcel(const Label& label) {
  if (label.bytes > kMaxBody) throw std::length_error("a parcel holds at most 4 MiB");
  const std::string_view body = body_for(label);
  bytes_.resize(sizeof label + body.size());
  std::memcpy(bytes_.data(), &label, sizeof label);
  std::memcpy(bytes_.data() + sizeof label, body.data(), body.size());
}

Parcel::~Parcel() { ::explicit_bzero(bytes_.data(), bytes_.size()); }

tc::Value Parcel::lend(tc::Mode mode) const {
  return pack(
      {bytes_.data(), bytes_.size()}, mode, [](std::string_view chars) { return tc::Bytes::view(chars); },
      view_of);
}

tc::Value Parcel::copy(tc::Mode mode) const {
  return pack(
      {bytes_.data(), bytes_.size()}, mode, [](std::string_view chars) { return tc::Bytes(chars); },
      [](std::string_view chars) { return view_of(chars).clone(); });
}

std::optional<Label> Parcel::open(const tc::Value& value) {
  const bool is_whole = value.kind() == tc::Value::Kind::bytes;
  if (!is_whole && value.items().size() != 2) return std::nullopt;
  const std::string_view front = chars_of(is_whole ? value : value.items()[0]);
  if (is_whole ? front.size() < sizeof(Label) : front.size() != sizeof(Label)) return std::nullopt;
  Label label;
  std::memcpy(&label, front.data(), sizeof label);
  const std::string_view body = is_whole ? front.substr(sizeof label) : chars_of(value.items()[1]);
  return label.bytes <= kMaxBody && body == body_for(label) ? std::optional(label) : std::nullopt;
}

}  // namespace chaos
