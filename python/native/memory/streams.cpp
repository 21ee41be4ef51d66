#include "python/native/memory/streams.h"

#include <map>
#include <optional>
#include <utility>

#include <fmt/core.h>

#include <tensorcall/error.h>

#include "agents/group.h"
#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

thread_local constinit std::optional<void*> foreign_stream;

nb::handle imported(const char* name) { return PyDict_GetItemString(PyImport_GetModuleDict(), name); }

// The cudaStream_t as an int, or None if PyTorch does not use that GPU. It calls only PyTorch's C functions,
// since Python code may hand the GIL to another thread.
nb::object current_handle(int index) {
  // By GPU, once PyTorch has answered for it. Guarded by the GIL, and never destroyed.
  static auto& getters = *new std::map<int, nb::object>;
  if (const auto known = getters.find(index); known != getters.end()) return known->second(index);

  const nb::handle cuda = imported("torch.cuda");
  if (!cuda || !nb::getattr(cuda, "_initialized", nb::none()).is(Py_True)) return nb::none();
  const nb::handle torch = imported("torch._C");
  if (torch.attr("_cuda_isInBadFork")().is(Py_True) ||
      index >= nb::cast<int>(torch.attr("_cuda_getDeviceCount")()))
    return nb::none();
  // Its first look at any stream makes a context on the current GPU, which on the agent's threads is cuda:0.
  const nb::object getter = torch.attr("_cuda_getCurrentRawStream");
  const nb::object before = torch.attr("_cuda_exchangeDevice")(index);
  nb::object handle = getter(index);
  torch.attr("_cuda_maybeExchangeDevice")(before);
  getters.emplace(index, getter);
  return handle;
}

void hand_over_to(int index, std::uintptr_t stream) {
  detail::Group::kHandOverTo(index, reinterpret_cast<void*>(stream));
}

}  // namespace

ForeignStream::ForeignStream(std::optional<void*> stream) noexcept
    : outer_(std::exchange(foreign_stream, stream)) {}

ForeignStream::~ForeignStream() { foreign_stream = outer_; }

void* current_stream(int index) {
  if (foreign_stream) return *foreign_stream;
  std::optional<Locked> locked;
  if (!holds_gil() && !locked.emplace()) return nullptr;
  try {
    const nb::object handle = current_handle(index);
    return handle.is_none() ? nullptr : PyLong_AsVoidPtr(handle.ptr());
  } catch (const nb::python_error& error) {
    // It must not outlive the GIL, so Ctrl-C is raised again once the core has returned.
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    throw DeviceError(fmt::format("PyTorch cannot name its current stream on cuda:{}: {}", index,
                                  from_message(nb::repr(error.value()))));
  }
}

void copy_all(int index, std::span<const core::DeviceCopy> copies, void* stream,
              std::span<const core::DeviceCopy> uploads) {
  const Unlocked unlocked;
  detail::Group::kCopyAll(index, copies, stream);
  for (const core::DeviceCopy& upload : uploads) detail::Group::kCopyAll(index, {&upload, 1}, stream);
}

void bind_streams(nb::module_& module) {
  module.def("current_handle", &current_handle);
  module.def("hand_over_to", &hand_over_to);
}

}  // namespace tensorcall::python
