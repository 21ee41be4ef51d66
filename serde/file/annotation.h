// What a file says of a PyTorch tensor that a Value has no room for. It rides on the tensor's memory, so C++
// saves it again with a tensor that it has loaded, and a clone has none.
#pragma once

#include <tensorcall/value.h>

namespace tensorcall::serde::file {

struct Annotation {
  // None, or the dict of the Python object.
  Value attributes;
  // The memory holds the negatives of the elements. Only a value that is about to be saved has this.
  bool is_negated = false;
};

// Each of these takes a dense, sparse or quantized tensor.

// The tensor itself if it is dense, and otherwise its values, on which its traits and annotation ride. Null
// if it is no tensor.
const Value* elements_of(const Value& tensor) noexcept;
// With these traits in place of those in `mask`. Throws SerializationError if it is no tensor.
Value with_traits(const Value& tensor, std::uint8_t mask, std::uint8_t traits);
// With this annotation in place of any other. Throws likewise.
Value with_annotation(const Value& tensor, Annotation annotation);
// An empty one if it has none.
const Annotation& annotation_of(const Value& tensor) noexcept;
const Annotation& annotation_of(const detail::TensorBody& tensor) noexcept;

}  // namespace tensorcall::serde::file
