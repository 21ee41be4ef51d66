// Runs a Python function for the core. Needs the GIL.
#pragma once

#include <memory>

#include <tensorcall/detail/handler.h>

#include "python/native/serve/responder.h"

namespace tensorcall::python {

// `served` is a tensorcall._serving.Served.
std::unique_ptr<detail::Handler> make_handler(nb::handle served, const ServeOptions& options,
                                              const Host& host);

}  // namespace tensorcall::python
