// Gives the code that users run on the agent's threads PyTorch's defaults, whatever ran there before. Needs
// the GIL.
#pragma once

#include <utility>

#include "python/native/gil.h"

namespace tensorcall::python {

// The scope of one handler or callback. The modes are reset at its end, when the reply has left.
class DefaultModes {
 public:
  DefaultModes() noexcept;
  DefaultModes(const DefaultModes&) = delete;
  DefaultModes& operator=(const DefaultModes&) = delete;
  ~DefaultModes();
};

// Calls a callback from a thread without the GIL. `make_args` returns its arguments. One that is moved in is
// freed with the GIL too, which an idle program might not take again for long.
template <class Function, class MakeArgs>
void call_back(Function&& function, MakeArgs make_args) noexcept {
  const Locked locked;
  if (!locked) return;
  const DefaultModes modes;
  const Function own(std::forward<Function>(function));
  try {
    call_user(own.get(), make_args());
  } catch (nb::python_error& error) {
    if (!must_end_quietly()) error.discard_as_unraisable(own.get());
  }
}

void bind_thread_modes(nb::module_& module);

}  // namespace tensorcall::python
