#include "gateway/stream.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <thrift/transport/TFDTransport.h>
#include <thrift/transport/TSSLSocket.h>

#include "gateway/protocol.h"

namespace tensorcall::gateway {
namespace {

namespace transports = apache::thrift::transport;

// It leaves the socket to its owner, and ends without the farewell, whose failure Thrift would print.
class TlsSocket final : public transports::TSSLSocket {
 public:
  TlsSocket(const TlsContext& context, int socket) : TSSLSocket(context, socket, unlimited_messages()) {
    server_ = true;
  }
  ~TlsSocket() override {
    SSL_free(std::exchange(ssl_, nullptr));
    socket_ = -1;
  }
};

void require_loaded(int result, std::string_view option, const std::string& path) {
  if (result == 1) return;
  const unsigned long code = ERR_get_error();
  ERR_clear_error();
  const char* reason = ERR_reason_error_string(code);
  throw UsageError(fmt::format("cannot use '{}' as the gateway's {}: {}", path, option,
                               reason != nullptr ? reason : core::error_text(ERR_GET_REASON(code))));
}

}  // namespace

// Not by Thrift's factory, which sets up and tears down OpenSSL for the whole process.
TlsContext tls_context_for(const GatewayOptions& options) {
  if (options.tls_certificate.empty()) {
    if (!options.tls_key.empty()) throw UsageError("the gateway has a tls_key, but no tls_certificate");
    return nullptr;
  }
  auto context = std::make_shared<transports::SSLContext>();
  SSL_CTX_set_min_proto_version(context->get(), TLS1_2_VERSION);
  // OpenSSL would ask for an encrypted key's password on the terminal.
  SSL_CTX_set_default_passwd_cb(context->get(), [](char*, int, int, void*) { return -1; });
  const std::string& key = options.tls_key.empty() ? options.tls_certificate : options.tls_key;
  require_loaded(SSL_CTX_use_certificate_chain_file(context->get(), options.tls_certificate.c_str()),
                 "tls_certificate", options.tls_certificate);
  require_loaded(SSL_CTX_use_PrivateKey_file(context->get(), key.c_str(), SSL_FILETYPE_PEM), "tls_key", key);
  require_loaded(SSL_CTX_check_private_key(context->get()), "tls_key", key);
  return context;
}

Stream stream_over(const core::Descriptor& socket, const TlsContext& tls) {
  const auto set = [&](int level, int option, int value) {
    core::check(::setsockopt(socket.get(), level, option, &value, sizeof value),
                "cannot set a socket option");
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  // An idle client may stay for good, but one that has vanished must not keep its thread.
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, 60);
  set(IPPROTO_TCP, TCP_KEEPINTVL, 10);
  if (tls) return std::make_unique<TlsSocket>(tls, socket.get());
  core::check(::fcntl(socket.get(), F_SETFL, 0), "cannot make a socket block");
  return std::make_unique<transports::TFDTransport>(
      socket.get(), transports::TFDTransport::NO_CLOSE_ON_DESTROY, unlimited_messages());
}

}  // namespace tensorcall::gateway
