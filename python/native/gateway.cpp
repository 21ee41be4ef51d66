#include "python/native/gateway.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <tensorcall/gateway.h>

#include "python/native/agent.h"

namespace tensorcall::python {
namespace {

// The GIL guards the pointer. Opening and closing wait for threads, so they run without it.
class OpenGateway {
 public:
  OpenGateway(const Agent& agent, const GatewayOptions& options) {
    const Unlocked unlocked;
    gateway_ = std::make_unique<Gateway>(agent.in_cpp(), options);
    port_ = gateway_->port();
  }
  OpenGateway(const OpenGateway&) = delete;
  OpenGateway& operator=(const OpenGateway&) = delete;
  ~OpenGateway() { close(); }

  int port() const noexcept { return port_; }

  void close() {
    std::unique_ptr<Gateway> closing = std::move(gateway_);
    if (!closing) return;
    const Unlocked unlocked;
    closing.reset();
  }

 private:
  std::unique_ptr<Gateway> gateway_;
  int port_ = 0;
};

}  // namespace

void bind_gateway(nb::module_& module) {
  nb::class_<GatewayOptions>(module, "GatewayOptions")
      .def(nb::init<>())
      .def_rw("functions", &GatewayOptions::functions)
      .def_rw("secret", &GatewayOptions::secret)
      .def_rw("host", &GatewayOptions::host)
      .def_rw("port", &GatewayOptions::port)
      .def_rw("tls_certificate", &GatewayOptions::tls_certificate)
      .def_rw("allow_plaintext", &GatewayOptions::allow_plaintext)
      .def_rw("tls_key", &GatewayOptions::tls_key)
      .def_rw("max_message_bytes", &GatewayOptions::max_message_bytes);
  nb::class_<OpenGateway>(module, "Gateway")
      .def(nb::init<const Agent&, const GatewayOptions&>(), nb::keep_alive<1, 2>())
      .def_prop_ro("port", &OpenGateway::port)
      .def("close", &OpenGateway::close);
}

}  // namespace tensorcall::python
