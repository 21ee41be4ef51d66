// Dense PyTorch tensors. PyTorch is reached through Python alone. Needs the GIL.
#pragma once

#include <array>
#include <optional>
#include <span>

#include <tensorcall/value.h>

#include "python/native/convert/dlpack.h"

namespace tensorcall::python {

class Torch {
 public:
  // A scope in which a subclass is read as a plain tensor, with none of its Python code.
  class Plainly {
   public:
    Plainly();
    Plainly(const Plainly&) = delete;
    Plainly& operator=(const Plainly&) = delete;
    ~Plainly();

   private:
    // Null without PyTorch.
    nb::object guard_;
  };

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

  // Nothing unless it is a dense Tensor or Parameter. Without `copies` it keeps the GIL, and so also returns
  // nothing for one that PyTorch would have to work on first, such as a negative view.
  std::optional<Value> read(nb::handle object, Copies* copies) const;
  // Its own memory, on any device. Nothing unless it is a Tensor or Parameter whose elements lie there as
  // they are. It throws for one that is not dense, and may let go of the GIL.
  std::optional<Value> read_in_place(nb::handle object) const;
  // Subclasses count.
  bool is_tensor(nb::handle object) const noexcept {
    return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(tensor_.ptr())) != 0;
  }
  bool is_subclass(nb::handle object) const noexcept {
    return is_tensor(object) && !object.type().is(tensor_) && !object.type().is(parameter_);
  }
  // As `read` without copies, for any of those, within Plainly. Nothing too if its memory cannot be read.
  std::optional<Value> try_to_read(nb::handle tensor) const;
  // These two are for a tensor that `try_to_read` cannot read, and keep the GIL too. The first is a list of
  // the dense tensors that a sparse one is made of, and null for any other.
  nb::object parts_of_sparse(nb::handle tensor) const;
  // Empty unless it has a storage in the host's memory.
  std::span<const std::byte> storage_on_host(nb::handle tensor) const;
  // For a tensor that nothing else in Python refers to, and that was read as `body`: whether nothing else can
  // reach its memory.
  bool has_memory_to_itself(nb::handle tensor, const detail::TensorBody& body) const;
  // The count of writes, which inference tensors lack.
  std::optional<std::int64_t> version_of(nb::handle tensor) const;
  // None if this release lacks it.
  nb::handle dtype_for(DType dtype) const noexcept { return dtypes_[static_cast<std::size_t>(dtype)]; }
  // Throws DeviceError for a CUDA tensor if this PyTorch cannot have one.
  nb::object make(const Value& tensor) const;
  // Makes a new tensor a Parameter, or has it require grad, if the traits say so.
  nb::object with_traits(nb::object made, std::uint8_t traits) const;

 private:
  explicit Torch(nb::handle adapter);

  // The references to a tensor from C++, and those to its storage from Python and from C++.
  using Counts = std::array<Py_ssize_t, 3>;
  struct LazyBits {
    bool is_conjugate = false;
    bool is_negative = false;
  };

  std::optional<Value> read_as(nb::handle tensor, std::uint8_t traits, Copies* copies) const;
  // Nothing for a quantized one, or one that is unknown here.
  std::optional<DType> dtype_of(nb::handle tensor) const;
  bool has_own_dispatch(nb::handle tensor) const;
  LazyBits lazy_bits_of(nb::handle tensor, DType dtype, bool may_unlock) const;
  // Whether DLPack can describe it.
  bool is_exported(DType dtype) const noexcept;
  Counts counts_of(nb::handle tensor, nb::handle storage) const;
  void mark_storage(nb::handle made, const Value& tensor, bool is_only_handle) const;
  Value borrow(nb::handle tensor, DType dtype, std::uint8_t traits) const;

  // The module tensorcall._torch, and what is needed of it for every tensor.
  const nb::object adapter_;
  const nb::object tensor_, parameter_, strided_, to_dlpack_, from_dlpack_, storage_use_count_, metadata_;
  // Older releases have only capsules.
  const std::optional<Exchange> exchange_;
  std::array<nb::object, detail::kDTypeCount> dtypes_;
  // The descriptors of Tensor's attributes. Looking one up by its name would take a third of each use.
  const nb::object dtype_, layout_, requires_grad_, untyped_storage_, is_neg_, use_count_;
  // Likewise, of a storage's.
  const nb::object cdata_, data_ptr_, resizable_;
  // An attribute of a received tensor's storage: the address of memory that nothing else refers to.
  const nb::str own_address_{"_tensorcall_own_address"};
  // Those of a new tensor that has been read. They differ between releases.
  Counts sole_counts_{};
};

}  // namespace tensorcall::python
