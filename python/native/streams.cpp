#include "python/native/streams.h"

#include <array>
#include <atomic>

#include <fmt/core.h>

#include <tensorcall/error.h>

#include "python/native/errors.h"
#include "python/native/torch.h"

namespace tensorcall::python {
namespace {

// By GPU, once Python has given an answer for it. The table is asked without the GIL, which spares a wait for
// any thread that computes. It needs the GIL only to fail, and only a first answer can.
// Release and acquire: the Exchange.
std::array<std::atomic<const Exchange*>, 128> shortcuts;

}  // namespace

void* current_stream(int index) {
  const auto slot = static_cast<std::size_t>(index);
  if (slot >= shortcuts.size()) return nullptr;  // PyTorch cannot name it.
  if (const Exchange* exchange = shortcuts[slot].load(std::memory_order_acquire))
    return exchange->current_stream(index);
  const Locked locked;
  if (!locked) return nullptr;
  try {
    const nb::object handle = nb::module_::import_("tensorcall._streams").attr("current_handle")(index);
    if (handle.is_none()) return nullptr;
    shortcuts[slot].store(Torch::if_imported()->exchange(), std::memory_order_release);
    return PyLong_AsVoidPtr(handle.ptr());
  } catch (const nb::python_error& error) {
    // It must not outlive the GIL, so Ctrl-C is raised again once the core has returned.
    if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    throw DeviceError(fmt::format("PyTorch cannot name its current stream on cuda:{}: {}", index,
                                  from_message(nb::repr(error.value()))));
  }
}

}  // namespace tensorcall::python
