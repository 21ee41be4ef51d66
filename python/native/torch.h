// Dense PyTorch tensors. PyTorch is reached through Python alone. Needs the GIL.
#pragma once

#include <array>
#include <optional>

#include <tensorcall/value.h>

#include "python/native/dlpack.h"

namespace tensorcall::python {

class Torch {
 public:
  // Null unless the program has imported PyTorch.
  static const Torch* if_imported();
  // Imports it. Null if it is not installed.
  static const Torch* if_installed();

  // The CUDA tensors of one message or file that PyTorch has to copy first.
  struct Copies {
    bool to_host = false;
    // A dict, so that tied tensors have one copy. Null until the first.
    nb::object made;
  };

  // Nothing unless it is a dense Tensor or Parameter.
  std::optional<Value> read(nb::handle object, Copies& copies) const;
  // Throws DeviceError for a CUDA tensor if this PyTorch cannot have one.
  nb::object make(const Value& tensor) const;
  // Null if this release has none.
  const Exchange* exchange() const noexcept { return exchange_ ? &*exchange_ : nullptr; }

 private:
  explicit Torch(nb::handle adapter);

  Value borrow(nb::handle tensor, DType dtype, std::uint8_t traits) const;

  // The module tensorcall._torch, and what is needed of it for every tensor.
  const nb::object adapter_;
  const nb::object tensor_, parameter_, strided_, to_dlpack_, from_dlpack_;
  // Older releases have only capsules.
  const std::optional<Exchange> exchange_;
  std::array<nb::object, detail::kDTypeCount> dtypes_;
  const nb::object dtype_, layout_, requires_grad_, is_conj_, is_neg_, untyped_storage_;
};

}  // namespace tensorcall::python
