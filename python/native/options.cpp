#include "python/native/options.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cmath>
#include <utility>

#include <fmt/core.h>

#include <tensorcall/detail/inspection.h>
#include <tensorcall/error.h>
#include <tensorcall/store.h>

#include "python/native/convert/targets.h"
#include "python/native/errors.h"

namespace tensorcall::python {
namespace {

using namespace nb::literals;
using Seconds = std::optional<double>;

// Over an object whose `get` returns None for a missing key.
class PythonStore final : public Store {
 public:
  explicit PythonStore(nb::object store) noexcept : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override {
    if (const Locked locked; locked) store_.get().attr("set")(key, value);
  }

  std::optional<std::string> get(const std::string& key) override {
    const Locked locked;
    if (!locked) return std::nullopt;
    return nb::cast<std::optional<std::string>>(store_.get().attr("get")(key));
  }

 private:
  const Held store_;
};

// An attribute that can only be set.
template <class Class, class Setter>
void def_setter(Class& type, const char* name, Setter setter) {
  type.def_prop_rw(
      name, [](nb::handle) { return nb::none(); }, setter, nb::for_setter(nb::arg().none()));
}

// What the program says here, it has not left to the launcher.
void bind_place(nb::class_<Options>& options) {
  def_setter(options, "rank", [](Options& self, int rank) {
    self.rank = rank;
    self.launcher_hints.rank = -1;
  });
  def_setter(options, "elastic", [](Options& self, bool elastic) {
    self.elastic = elastic;
    if (elastic && std::exchange(self.launcher_hints.rank, -1) != -1) self.rank = -1;
  });
  def_setter(options, "master_addr", [](Options& self, std::string host) {
    self.master_addr = std::move(host);
    self.launcher_hints.master_addr.reset();
  });
  def_setter(options, "master_port", [](Options& self, int port) {
    self.master_port = port;
    self.launcher_hints.has_master_port = true;
  });
  def_setter(options, "uses_master_port",
             [](Options& self, bool uses) { self.launcher_hints.uses_master_port = uses; });
}

void bind_agent_options(nb::module_& module) {
  nb::class_<Limits>(module, "Limits")
      .def_rw("max_message_bytes", &Limits::max_message_bytes)
      .def_rw("max_metadata_bytes", &Limits::max_metadata_bytes)
      .def_rw("max_tensors", &Limits::max_tensors)
      .def_rw("max_values", &Limits::max_values)
      .def_rw("max_depth", &Limits::max_depth);

  nb::class_<Options> options(module, "Options");
  options.def_static("from_env", &Options::from_env)
      .def_static("for_client",
                  [](nb::handle address) {
                    Options own = Options::for_client();
                    detail::read_address(to_name(address, "the address"), own);
                    return own;
                  })
      .def_rw("group", &Options::group)
      .def_rw("world_size", &Options::world_size)
      .def_rw("name", &Options::name)
      .def_rw("observer_port", &Options::observer_port)
      .def_rw("rendezvous_port", &Options::rendezvous_port)
      .def_rw("rendezvous_file", &Options::rendezvous_file)
      .def_rw("network_interface", &Options::network_interface)
      .def_rw("job_id", &Options::job_id)
      .def_rw("token", &Options::token)
      .def_rw("transports", &Options::transports)
      .def_rw("max_running_handlers", &Options::max_running_handlers)
      .def_rw("credit_bytes", &Options::credit_bytes)
      .def_rw("backlog_bytes", &Options::backlog_bytes)
      .def_rw("checksums", &Options::checksums)
      .def_rw("device_maps", &Options::device_maps)
      .def_rw("failover", &Options::failover)
      .def_rw("dial_only", &Options::dial_only)
      .def_rw("trace", &Options::trace)
      .def_rw("metrics_port", &Options::metrics_port)
      .def_rw("metrics_host", &Options::metrics_host)
      .def_ro("limits", &Options::limits);
  bind_place(options);
  def_setter(options, "tls", [](Options& self, bool tls) { self.tls = tls; });
  def_setter(options, "join_timeout",
             [](Options& self, Seconds time) { self.join_timeout = to_duration(time); });
  def_setter(options, "call_timeout",
             [](Options& self, Seconds time) { self.call_timeout = to_duration(time); });
  def_setter(options, "heartbeat_timeout",
             [](Options& self, Seconds time) { self.heartbeat_timeout = to_duration(time); });
  def_setter(options, "eviction_timeout",
             [](Options& self, Seconds time) { self.eviction_timeout = to_duration(time); });
  def_setter(options, "spin", [](Options& self, double seconds) {
    if (!(seconds >= 0)) throw nb::type_error();
    self.spin = to_duration(seconds);
  });
  def_setter(options, "port_range", [](Options& self, std::pair<int, int> ports) {
    self.port_range = {ports.first, ports.second};
  });
  def_setter(options, "receive_cuda_on",
             [](Options& self, int index) { self.receive_cuda_on = to_device(index); });
  def_setter(options, "store", [](Options& self, nb::object store) {
    self.store = std::make_shared<PythonStore>(std::move(store));
  });
}

CallOptions with_timeout(CallOptions options, Seconds seconds) {
  options.timeout = to_duration(seconds);
  if (*options.timeout <= Duration::zero())
    throw UsageError("a call's timeout must be positive; None means none");
  return options;
}

CallOptions with_mode(CallOptions options, nb::handle name) {
  options.mode = to_mode(name);
  return options;
}

// From a tensorcall.Retry, or None.
CallOptions with_retry(CallOptions options, nb::handle retry) {
  options.retry.reset();
  if (retry.is_none()) return options;
  options.retry = Retry{.attempts = nb::cast<int>(retry.attr("attempts")),
                        .backoff = to_duration(nb::cast<double>(retry.attr("backoff"))),
                        .max_backoff = to_duration(nb::cast<double>(retry.attr("max_backoff"))),
                        .idempotent = nb::cast<bool>(retry.attr("idempotent"))};
  return options;
}

CallOptions with_into(CallOptions options, nb::handle outline) {
  options.into = to_targets(outline);
  return options;
}

}  // namespace

Duration to_duration(Seconds seconds) {
  if (!seconds || *seconds >= core::seconds(kNoTimeout) / 2) return kNoTimeout;
  if (std::isnan(*seconds)) throw UsageError("a timeout must be a number of seconds or None, and not NaN");
  return std::chrono::ceil<Duration>(std::chrono::duration<double>(std::max(*seconds, 0.0)));
}

std::optional<Mode> to_mode(nb::handle name) {
  if (name.is_none()) return std::nullopt;
  for (const Mode mode : {Mode::payload_only, Mode::tensor_zip, Mode::pickle}) {
    if (name.equal(to_message(to_string(mode)))) return mode;
  }
  throw UsageError(fmt::format("mode is {}, but must be 'payload_only', 'tensor_zip', 'pickle' or None",
                               from_message(nb::repr(name))));
}

void bind_options(nb::module_& module) {
  bind_agent_options(module);
  nb::class_<ServeOptions>(module, "ServeOptions")
      .def(
          "__init__",
          [](ServeOptions* self, bool serial, nb::handle turn, nb::handle mode,
             std::optional<std::pair<int, double>> batch) {
            ServeOptions own{serial, to_mode(mode), std::string(to_name(turn, "the turn"))};
            if (batch) own.batch = {batch->first, to_duration(batch->second)};
            new (self) ServeOptions(std::move(own));
          },
          "serial"_a = false, "turn"_a = "", "mode"_a = nb::none(), "batch"_a = nb::none());
  nb::class_<CallOptions>(module, "CallOptions")
      .def(nb::init<>())
      .def("with_timeout", &with_timeout, "seconds"_a.none())
      .def("with_mode", &with_mode, "name"_a.none())
      .def("with_retry", &with_retry, "retry"_a.none())
      .def("with_into", &with_into, "outline"_a);
}

}  // namespace tensorcall::python
