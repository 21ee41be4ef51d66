// Runs a Python function for the core. Needs the GIL.
#pragma once

#include <memory>

#include <tensorcall/detail/handler.h>

#include "python/native/convert/values.h"
#include "rpc/progress/scheduler.h"

namespace tensorcall::python {

// `served` is a tensorcall._serving.Served.
std::unique_ptr<detail::Handler> make_handler(nb::object served, bool serial, const Receiver& receiver,
                                              rpc::Scheduler& scheduler);

void bind_handler(nb::module_& module);

}  // namespace tensorcall::python
