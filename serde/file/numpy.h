// NumPy's arrays and scalars as Values, made from their description and their bytes.
//
// A "descr" is what numpy.lib.format.dtype_to_descr gives: text such as "<f4", or for records a list of
// (name, descr) and (name, descr, shape). Everything here throws SerializationError, TypeError or UsageError
// for a wrong one, and none takes a dtype of Python objects.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde::file::numpy {

// Empty if NumPy has no such type.
std::string_view descr_of(DType dtype) noexcept;

// A pickle makes a dtype from a code such as "f4", and then gives it a state. This returns its descr.
void check_code(std::string_view code);
Value build_dtype(std::string_view code, const Value& state);

// These copy. `axes` lists the axes in the order in which they lie in memory, outermost first.
Value array(const Value& descr, const Shape& shape, const Shape& axes, ByteSpan data);
Value scalar(const Value& descr, ByteSpan data);
// The array of a dtype that has no DType, in the memory of a row-major uint8 tensor.
Value opaque_array(const Value& descr, const Shape& shape, const Value& bytes);

// The number, text or bytes that a scalar equals, if there is one.
std::optional<Value> plain(const Value& descr, ByteSpan data);

}  // namespace tensorcall::serde::file::numpy
