#include "serde/ties.h"

#include <bit>
#include <cstdint>

namespace tensorcall::serde {
namespace {

using detail::TensorBody;

bool tied(const TensorBody& a, const TensorBody& b) {
  return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides &&
         a.buffer.is_shared() == b.buffer.is_shared();
}

// Covers more than the address, since any number of different views may start at one.
std::uint64_t hash(const TensorBody& tensor) {
  constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
  std::uint64_t mixed = reinterpret_cast<std::uintptr_t>(tensor.data) * kGoldenRatio;
  for (std::size_t i = 0; i != tensor.shape.size(); ++i) {
    mixed = (std::rotl(mixed, 31) ^ static_cast<std::uint64_t>(tensor.shape[i])) * kGoldenRatio;
    mixed = (std::rotl(mixed, 31) ^ static_cast<std::uint64_t>(tensor.strides[i])) * kGoldenRatio;
  }
  return mixed ^ mixed >> 32;
}

}  // namespace

std::size_t& Ties::bucket_for(const TensorBody& tensor) {
  for (std::uint64_t at = hash(tensor);; ++at) {
    std::size_t& bucket = buckets_[at & (buckets_.size() - 1)];
    if (bucket == 0 || tied(tensors_[bucket - 1], tensor)) return bucket;
  }
}

std::size_t Ties::add(const TensorBody& tensor) {
  const std::size_t next = size();
  if (tensor.numel != 0 && next < kFew) {
    for (std::size_t i = 0; i != next; ++i) {
      if (tied(tensors_[i], tensor)) return i;
    }
  } else if (tensor.numel != 0) {
    if (2 * next >= buckets_.size()) {
      buckets_.assign(std::bit_ceil(8 * next), 0);
      for (std::size_t i = 0; i != next; ++i) {
        if (tensors_[i].get().numel != 0) bucket_for(tensors_[i]) = i + 1;
      }
    }
    std::size_t& bucket = bucket_for(tensor);
    if (bucket != 0) return bucket - 1;
    bucket = next + 1;
  }
  tensors_.emplace_back(tensor);
  return next;
}

}  // namespace tensorcall::serde
