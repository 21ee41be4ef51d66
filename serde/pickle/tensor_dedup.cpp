#include "serde/pickle/tensor_dedup.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <tensorcall/detail/value_access.h>

namespace tensorcall::serde {
namespace {

using detail::TensorBody;

bool same_view(const TensorBody& a, const TensorBody& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides &&
         a.buffer.is_shared() == b.buffer.is_shared();
}

}  // namespace

std::size_t likely_tensor_count(const Value& value) noexcept {
  using enum Value::Kind;
  if (value.kind() == list || value.kind() == tuple) {
    const auto& items = detail::ValueAccess::sequence(value).items;
    return !items.empty() && items.back().kind() == tensor ? items.size() : 0;
  }
  if (value.kind() != dict && value.kind() != ordered_dict) return 0;
  const auto& entries = detail::ValueAccess::dict(value).entries;
  return !entries.empty() && entries.back().second.kind() == tensor ? entries.size() : 0;
}

void TensorDedup::reserve(std::size_t count) {
  tensors_.reserve(count);
  expected_ = count;
}

// Covers more than the address, since any number of different views may start at one.
std::uint32_t TensorDedup::hash_of(const TensorBody& tensor) noexcept {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(tensor.data) * kGoldenRatio;
  for (std::size_t i = 0; i != tensor.shape.size(); ++i) {
    mixed = (std::rotl(mixed, 31) ^ static_cast<std::uint64_t>(tensor.shape[i])) * kGoldenRatio;
    mixed = (std::rotl(mixed, 31) ^ static_cast<std::uint64_t>(tensor.strides[i])) * kGoldenRatio;
  }
  return static_cast<std::uint32_t>(mixed >> 32);
}

// Returns an empty bucket if no tensor matches.
template <class Matches>
TensorDedup::Bucket& TensorDedup::search(std::uint32_t hash, Matches matches) noexcept {
  for (std::size_t at = hash;; ++at) {
    Bucket& bucket = buckets_[at & (buckets_.size() - 1)];
    if (bucket.entry == 0 || (bucket.hash == hash && matches(tensors_[bucket.entry - 1]))) return bucket;
  }
}

void TensorDedup::grow(std::size_t count) {
  const std::vector<Bucket> old = std::exchange(buckets_, std::vector<Bucket>(std::bit_ceil(2 * count)));
  const auto put = [&](Bucket bucket) {
    search(bucket.hash, [](const TensorBody&) { return false; }) = bucket;
  };
  for (const Bucket& bucket : old) {
    if (bucket.entry != 0) put(bucket);
  }
  for (std::uint32_t i = 0; old.empty() && i != size(); ++i) {
    if (tensors_[i].get().numel != 0) put({hash_of(tensors_[i]), i + 1});
  }
}

std::size_t TensorDedup::add(const TensorBody& tensor) {
  const std::size_t next = size();
  if (tensor.numel != 0 && next < kFew) {
    for (std::size_t i = 0; i != next; ++i) {
      if (same_view(tensors_[i], tensor)) return i;
    }
  } else if (tensor.numel != 0) {
    if (2 * next >= buckets_.size()) grow(std::max(4 * next, expected_));
    const std::uint32_t hash = hash_of(tensor);
    Bucket& bucket = search(hash, [&](const TensorBody& other) { return same_view(other, tensor); });
    if (bucket.entry != 0) return bucket.entry - 1;
    bucket = {hash, static_cast<std::uint32_t>(next + 1)};
  }
  tensors_.emplace_back(tensor);
  return next;
}

}  // namespace tensorcall::serde
