// Finds the tensors of a message that are equal in address, dtype, shape and strides, in linear time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include <tensorcall/detail/small_vector.h>
#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

namespace tensorcall::serde {

// A guess that takes constant time: the length of a list or dict that ends with a tensor, and otherwise zero.
std::size_t likely_tensor_count(const Value& value) noexcept;

class TensorDedup {
 public:
  // Before the first `add`.
  void reserve(std::size_t count);
  // Returns the number of the tensor that this one equals. If there is none, it gets the next number,
  // which is `size()` before the call. Tensors without elements equal no other. They must outlive this.
  std::size_t add(const detail::TensorBody& tensor);
  // For a tensor that will be added soon. Always inlined, for the reason that prefetch.h gives.
  [[gnu::always_inline]] void prefetch(const detail::TensorBody& tensor) const noexcept {
    if (buckets_.size() > kCachedBuckets)
      __builtin_prefetch(&buckets_[hash_of(tensor) & (buckets_.size() - 1)], 1);
  }

  std::size_t size() const noexcept { return tensors_.size(); }
  const detail::TensorBody& operator[](std::size_t number) const noexcept { return tensors_[number]; }

 private:
  // So few are searched one by one, with no table.
  static constexpr std::size_t kFew = 8;
  // A table of this size stays in the cache while the tensors pass through it.
  static constexpr std::size_t kCachedBuckets = 4096;

  // With its hash here, a search and a growing table leave the tensors themselves alone, which are rarely in
  // the cache once there are thousands.
  struct Bucket {
    std::uint32_t hash = 0;
    // A tensor's number plus one, or zero.
    std::uint32_t entry = 0;
  };

  static std::uint32_t hash_of(const detail::TensorBody& tensor) noexcept;
  template <class Matches>
  Bucket& search(std::uint32_t hash, Matches matches) noexcept;
  void grow(std::size_t count);

  detail::SmallVector<std::reference_wrapper<const detail::TensorBody>, kFew> tensors_;
  std::size_t expected_ = 0;
  // Open addressing.
  std::vector<Bucket> buckets_;
};

}  // namespace tensorcall::serde
