// The training blocks, behind tensorcall.training. That package hands them only dense CPU tensors. Needs the
// GIL.
#pragma once

#include <tensorcall/training/tensor_dict.h>

#include "python/native/convert/values.h"

namespace tensorcall::python {

// Borrows its memory. Throws UsageError for anything but a dense tensor or array.
Tensor to_tensor(nb::handle object, std::string_view what);

// In Python a TensorDict is a list of (name, tensor), and the metadata. Where the receiver has no kind of its
// own, tensors are of the one that the metadata names.
training::TensorDict to_tensor_dict(nb::handle parts);
nb::object to_python(training::TensorDict dict, Receiver receiver);

void bind_embedding(nb::module_& module);
void bind_federated(nb::module_& module);
void bind_clients(nb::module_& module);

}  // namespace tensorcall::python
