// Joins the transport to tensorcall's conformance suite: directly and, if WEBSOCKET_URL leads to
// WEBSOCKET_PORT of this machine, through that proxy.
#include "conformance.h"

#include <cstdlib>

#include "transport.h"

namespace tensorcall::conformance {
namespace {

std::shared_ptr<Transport> make_direct() { return websocket::make_transport({.port = 0}); }

// The proxy leads to one port, so all tests share the transport that has it.
std::shared_ptr<Transport> make_proxied() {
  static const auto kShared = websocket::make_transport(
      {.port = std::stoi(std::getenv("WEBSOCKET_PORT")), .url = std::getenv("WEBSOCKET_URL")});
  return kShared;
}

std::string without_proxy() {
  const bool is_set = std::getenv("WEBSOCKET_URL") != nullptr && std::getenv("WEBSOCKET_PORT") != nullptr;
  return is_set ? "" : "WEBSOCKET_URL and WEBSOCKET_PORT name no proxy";
}

INSTANTIATE_TEST_SUITE_P(Direct, Conformance, testing::Values(Subject{.make = make_direct}));
INSTANTIATE_TEST_SUITE_P(Proxied, Conformance,
                         testing::Values(Subject{.make = make_proxied, .obstacle = without_proxy}));

}  // namespace
}  // namespace tensorcall::conformance
