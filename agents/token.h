// The secret of a group.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include <tensorcall/options.h>

#include "transport/tcp/tls_key.h"

namespace tensorcall::agents {

struct Secret {
  std::string token;
  // Null without TLS.
  std::shared_ptr<const transport::TlsKey> tls_key;
};

// The user's token file. Throws Error without a home directory.
std::filesystem::path token_path();

// If the options name no token, reads the user's token file, making it first if there is none. Throws
// JoinError.
Secret secret_of(const Options& options);

}  // namespace tensorcall::agents
