// A tensorcall transport over binary WebSockets, for clients that reach their server only through an HTTP
// proxy.
//
// The server has one HTTP port. Each of its agent's listeners is a path under it, /NUMBER, so one rule in the
// proxy serves them all. Clients only dial out. It does not encrypt.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <tensorcall/transport.h>

namespace websocket {

struct Settings {
  // On the server: its HTTP port, where 0 means any, and the IP address that has it.
  std::optional<std::uint16_t> port;
  std::string host = "127.0.0.1";
  // On a client: the server, or a reverse proxy in front of it, as ws://HOST[:PORT][/PATH].
  std::string url;
  // A forward proxy that takes CONNECT, as http://HOST[:PORT]. Optional.
  std::string proxy;
};

// Its name is "websocket". Throws tensorcall::UsageError for a malformed address, and Error for a port that
// is taken.
std::shared_ptr<tensorcall::Transport> make_transport(const Settings& settings);

}  // namespace websocket
