// The parts of data.pkl that describe a dense tensor, in messages and in files.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "serde/pickle/stack.h"

namespace tensorcall::serde {

// Knows the built-in names too. Returns no symbol for any other.
Symbol find_torch(std::string_view module, std::string_view name) noexcept;

// Throws UsageError.
inline Value make_tensor(Buffer memory, DType dtype, const Shape& shape, const Shape& strides,
                         std::uint8_t traits) {
  return detail::ValueAccess::make(
      Value::Kind::tensor,
      detail::make_ref<const detail::TensorBody>(std::move(memory), dtype, shape, strides, traits));
}

struct StorageId {
  DType dtype;
  std::string_view key;
  std::string_view location;
  std::int64_t count;
};

// These throw SerializationError or TypeError.
StorageId read_storage_id(std::span<Slot> id);
Shape dims_of(const Value& tuple);

}  // namespace tensorcall::serde
