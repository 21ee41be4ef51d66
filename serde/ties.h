// Finds the tensors of a message that are equal in address, dtype, shape and strides, in linear time.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include <tensorcall/detail/small_vector.h>
#include <tensorcall/tensor.h>

namespace tensorcall::serde {

class Ties {
 public:
  // Returns the number of the tensor that this one is tied to. If there is none, it gets the next number,
  // which is `size()` before the call. Tensors without elements are never tied. They must outlive this.
  std::size_t add(const detail::TensorBody& tensor);

  std::size_t size() const noexcept { return tensors_.size(); }
  const detail::TensorBody& operator[](std::size_t number) const noexcept { return tensors_[number]; }

 private:
  // So few are searched one by one, with no table.
  static constexpr std::size_t kFew = 8;

  std::size_t& bucket_for(const detail::TensorBody& tensor);

  detail::SmallVector<std::reference_wrapper<const detail::TensorBody>, kFew> tensors_;
  // Open addressing. A bucket holds a number plus one, or zero.
  std::vector<std::size_t> buckets_;
};

}  // namespace tensorcall::serde
