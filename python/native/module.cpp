// The module tensorcall._native. _native.pyi describes it.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "python/native/agent.h"
#include "python/native/convert/landing.h"
#include "python/native/convert/numpy.h"
#include "python/native/errors.h"
#include "python/native/files.h"
#include "python/native/gateway.h"
#include "python/native/memory/gift.h"
#include "python/native/memory/sharing.h"
#include "python/native/memory/streams.h"
#include "python/native/options.h"
#include "python/native/references.h"
#include "python/native/serve/responder.h"
#include "python/native/serve/served_call.h"
#include "python/native/serve/snapshot.h"
#include "python/native/serve/thread_modes.h"
#include "python/native/spans.h"
#include "python/native/training/bindings.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;

template <auto kMethod>
void def_call(nb::class_<Agent>& type, const char* name) {
  type.def(
      name,
      [](const Agent& self, const CallOptions& options, nb::handle peer, nb::handle function,
         const nb::tuple& args, const nb::dict& kwargs, nb::handle into) {
        return (self.*kMethod)({options, peer, function, args, kwargs, into});
      },
      "options"_a, "peer"_a.none(), "function"_a.none(), "args"_a, "kwargs"_a, "into"_a = nb::none());
}

void bind_agent(nb::module_& module) {
  Encoded::type =
      nb::class_<Encoded>(module, "Encoded", "Arguments that `encode` has prepared for any number of calls.");

  nb::class_<Agent> agent(module, "Agent");
  agent
      .def(nb::init<Options, nb::object, nb::handle, bool>(), "options"_a, "classes"_a, "tensors"_a.none(),
           "is_client"_a = false)
      .def_prop_ro("rank", &Agent::rank)
      .def_prop_ro("world_size", &Agent::world_size)
      .def_prop_ro("name", [](const Agent& self) { return self.options().name; })
      .def_prop_ro("is_elastic", [](const Agent& self) { return self.options().elastic; })
      .def_prop_ro("has_left", &Agent::has_left)
      .def("serve", &Agent::serve, "name"_a, "served"_a, "options"_a)
      .def("watch_members", &Agent::watch_members)
      .def("members", &Agent::members)
      .def("join", &Agent::join)
      .def(
          "shutdown",
          [](Agent& self, std::optional<double> seconds, std::optional<double> orphan_seconds) {
            self.shutdown(to_duration(seconds), to_duration(orphan_seconds));
          },
          "seconds"_a.none(), "orphan_seconds"_a.none())
      .def("flush_sends", &Agent::flush_sends)
      .def("close", &Agent::close)
      .def("allocate",
           [](const Agent& self, const std::vector<std::int64_t>& shape, std::string_view dtype, int device,
              nb::handle kind) { return self.allocate(shape, dtype_named(dtype), to_device(device), kind); })
      .def("holds", &Agent::holds)
      .def("keep", &Agent::keep, "value"_a.none())
      .def("local", &Agent::local)
      .def("rank_of", &Agent::rank_of, "peer"_a.none())
      .def("name_of", &Agent::name_of, "peer"_a.none())
      .def("stats", &Agent::stats, "peer"_a.none())
      .def("all_stats", &Agent::all_stats)
      .def("encode", &Agent::encode)
      .def("barrier", &Agent::barrier)
      .def("broadcast", &Agent::broadcast, "options"_a, "value"_a.none(), "root"_a, "ranks"_a,
           "into"_a.none())
      .def("all_gather", &Agent::all_gather, "options"_a, "value"_a.none(), "ranks"_a, "into"_a.none());
  def_call<&Agent::call>(agent, "call");
  def_call<&Agent::call_async>(agent, "call_async");
  def_call<&Agent::call_all>(agent, "call_all");
  def_call<&Agent::send>(agent, "send");
  def_call<&Agent::stream>(agent, "stream");
  def_call<&Agent::remote>(agent, "remote");
}

}  // namespace
}  // namespace tensorcall::python

NB_MODULE(_native, module) {
  using namespace tensorcall::python;
  // Received arrays and agents may live until the process ends.
  nb::set_leak_warnings(false);
  module.attr("__version__") = TENSORCALL_VERSION;
  module.attr("FETCH") = tensorcall::detail::kFetch;
  translate_errors();
  bind_gil(module);
  bind_numpy(module);
  bind_options(module);
  bind_pending(module);
  bind_served_call(module);
  bind_responder(module);
  bind_items(module);
  bind_thread_modes(module);
  bind_gift(module);
  bind_sharing(module);
  bind_snapshot(module);
  bind_references(module);
  bind_agent(module);
  bind_files(module);
  bind_gateway(module);
  bind_spans(module);
  bind_embedding(module);
  bind_model_sync(module);
  bind_average(module);
  bind_clients(module);
  bind_streams(module);
  bind_landing(module);
}
