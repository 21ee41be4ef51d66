// The secret of a group.
#pragma once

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

// If the options name no token, reads the user's token file, making it first if there is none. Throws
// JoinError.
Secret secret_of(const Options& options);

}  // namespace tensorcall::agents
