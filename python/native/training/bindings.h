// The training blocks, behind tensorcall.training. Needs the GIL.
#pragma once

#include <thread>
#include <type_traits>

#include <tensorcall/error.h>
#include <tensorcall/training/tensor_dict.h>

#include "python/native/convert/values.h"
#include "python/native/errors.h"

namespace tensorcall::python {

// Runs Python code for the core, on any thread that does not hold the GIL.
class WithGil {
 public:
  // Python's exceptions pass as they are on the thread that has made this, which returns to Python. On a
  // handler's thread they must not outlive the GIL, and become a DeviceError.
  template <class Work>
  std::invoke_result_t<Work> operator()(Work work) const {
    const Locked locked;
    if (!locked) throw CancelledError("the interpreter is exiting");
    try {
      return work();
    } catch (const nb::python_error& error) {
      if (std::this_thread::get_id() == home_) throw;
      throw DeviceError(shown(error.value()));
    }
  }

 private:
  std::thread::id home_ = std::this_thread::get_id();
};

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
void bind_runs(nb::module_& module);
void bind_average(nb::module_& module);
void bind_clients(nb::module_& module);

}  // namespace tensorcall::python
