// The settings of an agent and of a call, as Python gives them. Needs the GIL.
#pragma once

#include <optional>

#include <tensorcall/options.h>

#include "python/native/gil.h"

namespace tensorcall::python {

// None and infinity mean no timeout. Throws UsageError for NaN.
Duration to_duration(std::optional<double> seconds);
// From a mode's name, or None. Throws UsageError.
std::optional<Mode> to_mode(nb::handle name);

// From a GPU's index, or -1 for the CPU.
constexpr Device to_device(int index) noexcept { return index < 0 ? Device::cpu() : Device::cuda(index); }

void bind_options(nb::module_& module);

}  // namespace tensorcall::python
