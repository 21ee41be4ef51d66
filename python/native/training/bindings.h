// The training blocks, behind tensorcall.training. Needs the GIL.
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

// For a list of (name, tensor), of which some are on devices.
std::shared_ptr<detail::Accelerator> accelerator_for(nb::handle named_tensors);

void bind_embedding(nb::module_& module);
void bind_model_sync(nb::module_& module);
void bind_average(nb::module_& module);
void bind_clients(nb::module_& module);

}  // namespace tensorcall::python
