// The secret of a group.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include <tensorcall/options.h>

#include "transport/tcp/tls_key.h"

namespace tensorcall::agents {

// A shorter secret might be guessed, so it is good on one machine only.
inline constexpr std::size_t kShortestSecret = 16;
inline constexpr const char* kShortToken =
    "the token has fewer than 16 bytes, which is too easy to guess for use beyond loopback. Set "
    "TENSORCALL_TOKEN on every rank to the output of one run of `openssl rand -hex 32`";

struct Encryption {
  // Null if the user has turned TLS off.
  std::shared_ptr<const transport::TlsKey> key;
  // TLS is only for peers on other machines.
  bool is_automatic = false;
};

struct Secret {
  std::string token;
  Encryption tls;
};

// The user's token file. Throws Error without a home directory.
std::filesystem::path token_path();

// If the options name no token, reads the user's token file, making it first if there is none. Throws
// JoinError.
Secret secret_of(const Options& options);
// The same for an agent that is about to join. It refuses a short token at once if the options name a host or
// an interface beyond loopback. Otherwise that is left to each connection.
Secret secret_for_joining(const Options& options);

}  // namespace tensorcall::agents
