// Stacks the arguments of a batch's calls, and splits its result into their rows.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include <tensorcall/value.h>

namespace tensorcall::core {

// Copies tensors of one shape on one GPU into a new one, one after another. Throws DeviceError.
using StackOnDevice = std::function<Buffer(std::span<const Value>)>;

// Whether it holds a tensor. Throws WrongArgumentsError if it holds one of a kind that cannot be stacked.
bool has_rows(const Value& argument);
// Whether they differ in nothing but the elements of their tensors.
bool have_same_form(const Value& one, const Value& other);
// Of values that have the same form. Without `on_device`, tensors on a GPU are left for Python to stack.
Value stack(std::span<const Value> values, const StackOnDevice* on_device);
// Views of the result's tensors, with all else repeated. Throws SerializationError unless it has so many
// rows.
std::vector<Value> split(const Value& result, std::size_t rows);
// With a copy of each tensor on the host that could still change.
Value with_stable_tensors(const Value& result);

}  // namespace tensorcall::core
