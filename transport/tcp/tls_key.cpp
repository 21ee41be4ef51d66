#include "transport/tcp/tls_key.h"

#include <new>

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/hmac.h>
#include <openssl/ssl.h>

#include <tensorcall/error.h>

namespace tensorcall::transport {
namespace {

constexpr std::string_view kIdentity = "tensorcall";
constexpr std::string_view kKeyLabel = "tensorcall tls key";
constexpr const char* kCipher = "TLS_AES_128_GCM_SHA256";
constexpr std::array<unsigned char, 2> kCipherId = {0x13, 0x01};

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

void require(bool succeeded) {
  if (succeeded) return;
  const char* reason = ERR_reason_error_string(ERR_get_error());
  ERR_clear_error();
  throw JoinError(
      fmt::format("OpenSSL cannot set up TLS 1.3 with {}: {}. To do without encryption, set TENSORCALL_TLS=0",
                  kCipher, reason != nullptr ? reason : "it gives no reason"));
}

}  // namespace

void FreeTls::operator()(SSL* session) const noexcept { SSL_free(session); }
void FreeTls::operator()(SSL_CTX* context) const noexcept { SSL_CTX_free(context); }

// OpenSSL takes a pre-shared key in the form of a session to resume, and frees that itself.
struct TlsKey::Callbacks {
  static int make_session(SSL* ssl, SSL_SESSION** session) {
    const auto& key = static_cast<const TlsKey*>(SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl)))->key_;
    const SSL_CIPHER* cipher = SSL_CIPHER_find(ssl, kCipherId.data());
    *session = SSL_SESSION_new();
    if (*session != nullptr && cipher != nullptr && SSL_SESSION_set_cipher(*session, cipher) == 1 &&
        SSL_SESSION_set_protocol_version(*session, TLS1_3_VERSION) == 1 &&
        SSL_SESSION_set1_master_key(*session, key.data(), key.size()) == 1) {
      return 1;
    }
    SSL_SESSION_free(*session);
    *session = nullptr;
    return 0;
  }

  static int offer(SSL* ssl, const EVP_MD* /*digest*/, const unsigned char** identity, std::size_t* size,
                   SSL_SESSION** session) {
    *identity = bytes_of(kIdentity);
    *size = kIdentity.size();
    return make_session(ssl, session);
  }

  static int find(SSL* ssl, const unsigned char* identity, std::size_t size, SSL_SESSION** session) {
    if (std::string_view(reinterpret_cast<const char*>(identity), size) != kIdentity) return 0;
    return make_session(ssl, session);
  }
};

// The system's openssl.cnf sets a context's defaults, so all that matters is set here.
TlsKey::TlsKey(std::string_view secret) {
  // An agent's threads may still send heartbeats while the process exits.
  require(OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr) == 1);
  require(HMAC(EVP_sha256(), secret.data(), static_cast<int>(secret.size()), bytes_of(kKeyLabel),
               kKeyLabel.size(), key_.data(), nullptr) != nullptr);
  context_.reset(SSL_CTX_new(TLS_method()));
  SSL_CTX* context = context_.get();
  require(context != nullptr && SSL_CTX_set_app_data(context, this) == 1 &&
          SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) == 1 &&
          SSL_CTX_set_ciphersuites(context, kCipher) == 1 && SSL_CTX_set_num_tickets(context, 0) == 1 &&
          SSL_CTX_set_max_early_data(context, 0) == 1 && SSL_CTX_set_recv_max_early_data(context, 0) == 1);
  SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
  // Without a key exchange, a token that leaks later would open all that was recorded.
  SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
  SSL_CTX_set_psk_use_session_callback(context, Callbacks::offer);
  SSL_CTX_set_psk_find_session_callback(context, Callbacks::find);
  // A server may ignore the key and show a certificate instead. None is good enough.
  SSL_CTX_set_cert_verify_callback(
      context, [](X509_STORE_CTX*, void*) { return 0; }, nullptr);
}

std::unique_ptr<SSL, FreeTls> TlsKey::open(TlsRole role) const {
  std::unique_ptr<SSL, FreeTls> session(SSL_new(context_.get()));
  if (!session) throw std::bad_alloc();
  role == TlsRole::client ? SSL_set_connect_state(session.get()) : SSL_set_accept_state(session.get());
  SSL_set_verify(session.get(), role == TlsRole::client ? SSL_VERIFY_PEER : SSL_VERIFY_NONE, nullptr);
  return session;
}

}  // namespace tensorcall::transport
