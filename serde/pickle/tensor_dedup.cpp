#include "serde/pickle/tensor_dedup.h"

#include <bit>
#include <utility>

namespace tensorcall::serde {
namespace {

using detail::TensorBody;

bool tied(const TensorBody& a, const TensorBody& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides &&
         a.buffer.is_shared() == b.buffer.is_shared();
}

// Covers more than the address, since any number of different views may start at one.
std::uint32_t hash_of(const TensorBody& tensor) {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(tensor.data) * kGoldenRatio;
  for (std::size_t i = 0; i != tensor.shape.size(); ++i) {
    mixed = (std::rotl(mixed, 31) ^ static_cast<std::uint64_t>(tensor.shape[i])) * kGoldenRatio;
    mixed = (std::rotl(mixed, 31) ^ static_cast<std::uint64_t>(tensor.strides[i])) * kGoldenRatio;
  }
  return static_cast<std::uint32_t>(mixed >> 32);
}

}  // namespace

// Returns an empty bucket if no tensor matches.
template <class Matches>
TensorDedup::Bucket& TensorDedup::search(std::uint32_t hash, Matches matches) noexcept {
  for (std::size_t at = hash;; ++at) {
    Bucket& bucket = buckets_[at & (buckets_.size() - 1)];
    if (bucket.entry == 0 || (bucket.hash == hash && matches(tensors_[bucket.entry - 1]))) return bucket;
  }
}

void TensorDedup::grow() {
  const std::vector<Bucket> old = std::exchange(buckets_, std::vector<Bucket>(std::bit_ceil(8 * size())));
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
      if (tied(tensors_[i], tensor)) return i;
    }
  } else if (tensor.numel != 0) {
    if (2 * next >= buckets_.size()) grow();
    const std::uint32_t hash = hash_of(tensor);
    Bucket& bucket = search(hash, [&](const TensorBody& other) { return tied(other, tensor); });
    if (bucket.entry != 0) return bucket.entry - 1;
    bucket = {hash, static_cast<std::uint32_t>(next + 1)};
  }
  tensors_.emplace_back(tensor);
  return next;
}

}  // namespace tensorcall::serde
