// The way back from a Python tensor to the memory that `allocate` returned. It goes by address, since any
// view may be given or shared. Thread-safe.
#pragma once

#include <optional>

#include <tensorcall/tensor.h>
#include <tensorcall/value.h>

namespace tensorcall::python {

// The same bytes, which `on_own_memory` recognises until the last view of them has gone. Up to then `memory`
// has one more handle, and so cannot be given.
Buffer register_allocation(Buffer memory);

// The same bytes on their allocation's own storage, if they lie in one.
std::optional<Buffer> allocation_of(const Buffer& part);
// The tensor on its allocation's own storage, if it lies in one.
std::optional<Value> on_own_memory(const Value& tensor);
// The same view of other memory.
Value with_memory(const detail::TensorBody& view, Buffer memory);

}  // namespace tensorcall::python
