// Finds the tensors of a message that are equal in address, dtype, shape and strides, in linear time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include <tensorcall/detail/small_vector.h>
#include <tensorcall/tensor.h>

namespace tensorcall::serde {

class TensorDedup {
 public:
  // Returns the number of the tensor that this one is tied to. If there is none, it gets the next number,
  // which is `size()` before the call. Tensors without elements are never tied. They must outlive this.
  std::size_t add(const detail::TensorBody& tensor);

  std::size_t size() const noexcept { return tensors_.size(); }
  const detail::TensorBody& operator[](std::size_t number) const noexcept { return tensors_[number]; }

 private:
  // So few are searched one by one, with no table.
  static constexpr std::size_t kFew = 8;

  // With its hash here, a search and a growing table leave the tensors themselves alone, which are rarely in
  // the cache once there are thousands.
  struct Bucket {
    std::uint32_t hash = 0;
    // A tensor's number plus one, or zero.
    std::uint32_t entry = 0;
  };

  template <class Matches>
  Bucket& search(std::uint32_t hash, Matches matches) noexcept;
  void grow();

  detail::SmallVector<std::reference_wrapper<const detail::TensorBody>, kFew> tensors_;
  // Open addressing.
  std::vector<Bucket> buckets_;
};

}  // namespace tensorcall::serde
