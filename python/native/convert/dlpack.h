// Tensors from and to DLPack, with no copy. Needs the GIL.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include <tensorcall/value.h>

#include "python/native/convert/dlpack_abi.h"
#include "python/native/gil.h"

namespace tensorcall::python {

using Dimensions = std::span<const std::int64_t>;

// A tensor of memory that `owner` keeps alive. `data` points to the element at index zero.
Value borrow_tensor(nb::object owner, const void* data, DType dtype, Dimensions shape, Dimensions strides,
                    std::uint8_t traits, Device device = {});

// The capsule stays unused, so it owns the memory for as long as it lives. `dtype` replaces the capsule's.
Value from_dlpack(nb::handle capsule, nb::object owner, std::uint8_t traits, std::optional<DType> dtype = {});

// Whether every consumer knows the dtype.
bool is_basic(DType dtype) noexcept;

// Whether DLPack has it, and so does every producer that has an Exchange.
bool is_in_dlpack(DType dtype) noexcept;

// Those that a consumer knows. Any other dtype becomes the integer of its size.
enum class Types : std::uint8_t { basic, all };

nb::object to_dlpack(const Value& tensor, Types types = Types::basic);

// DLPack's table of C functions for one class. It does what capsules do, in half the time.
class Exchange {
 public:
  // Nothing if the class has no table that is known here.
  static std::optional<Exchange> of(nb::handle type);

  // As `from_dlpack`.
  Value read(nb::handle object, nb::object owner, std::uint8_t traits, DType dtype) const;
  // As `to_dlpack`.
  nb::object make(const Value& tensor) const;

 private:
  explicit Exchange(const dlpack::ExchangeTable* table) noexcept : table_(table) {}

  const dlpack::ExchangeTable* table_;
};

}  // namespace tensorcall::python
