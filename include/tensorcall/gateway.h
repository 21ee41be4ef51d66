// A standard Apache Thrift port on an agent, through which programs in any language call the functions that
// are exported to it. Any thread may use it. See docs/gateway.md, and share/tensorcall/gateway.thrift.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include <tensorcall/agent.h>
#include <tensorcall/detail/export.h>

namespace tensorcall {
namespace gateway {
class Server;
}  // namespace gateway

struct GatewayOptions {
  // The names that clients may call. They may be served later.
  std::vector<std::string> functions;
  // What clients log in with. Empty means TENSORCALL_GATEWAY_SECRET. It must differ from the group's token.
  std::string secret;
  // An IP address. "0.0.0.0" or "::" means every one. Any but loopback needs a certificate, and a secret of
  // at least 16 bytes.
  std::string host = "127.0.0.1";
  // 0 means any free one.
  int port = 9090;
  // Both are PEM files. With them, clients must use TLS. The key may be in the certificate's file.
  std::string tls_certificate;
  std::string tls_key;
  // The largest request or reply. Thrift's frames hold under 2 GiB.
  std::uint64_t max_message_bytes = std::uint64_t{256} << 20;
  // Lets it listen beyond loopback without a certificate, as behind a proxy that encrypts.
  bool allow_plaintext = false;
};

class TENSORCALL_API Gateway {
 public:
  // Listens at once, and takes calls from `join` until the agent leaves. It must not outlive the agent.
  // Throws UsageError for a bad option, and Error if it cannot listen.
  Gateway(ProcessGroupAgent& agent, GatewayOptions options);
  Gateway(const Gateway&) = delete;
  Gateway& operator=(const Gateway&) = delete;
  // Closes every connection and cancels their calls. It does not wait for handlers.
  ~Gateway();

  // The port on which it listens.
  int port() const noexcept { return port_; }

 private:
  std::unique_ptr<gateway::Server> server_;
  int port_;
  detail::Lineage lineage_;
};

}  // namespace tensorcall
