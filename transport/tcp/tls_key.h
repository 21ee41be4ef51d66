// A secret as the pre-shared key of TLS 1.3, and the settings under which nothing else gets a peer in.
// Thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>

#include <openssl/ossl_typ.h>

namespace tensorcall::transport {

// The client proves the key first.
enum class TlsRole : std::uint8_t { client, server };

struct FreeTls {
  void operator()(SSL* session) const noexcept;
  void operator()(SSL_CTX* context) const noexcept;
};

class TlsKey {
 public:
  // Throws JoinError if this OpenSSL cannot do that.
  explicit TlsKey(std::string_view secret);
  TlsKey(const TlsKey&) = delete;
  TlsKey& operator=(const TlsKey&) = delete;

  // It must not outlive the key.
  std::unique_ptr<SSL, FreeTls> open(TlsRole role) const;

 private:
  struct Callbacks;

  std::unique_ptr<SSL_CTX, FreeTls> context_;
  std::array<unsigned char, 32> key_{};
};

}  // namespace tensorcall::transport
