// Makes connections that have passed the handshake, over any transport. No other kind reaches the rest of the
// agent. Thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include <tensorcall/transport.h>

#include "agents/auth/handshake_driver.h"
#include "agents/config/token.h"
#include "core/os/event_loop.h"
#include "rpc/engine.h"

namespace tensorcall::agents {

bool leaves_this_machine(const Connection& connection);

class Authenticator : public std::enable_shared_from_this<Authenticator> {
 public:
  // Called on any thread, and must not block.
  using OnHandshake = std::function<void(HandshakeResult)>;

  Authenticator(std::shared_ptr<rpc::Engine> engine, core::EventLoop& loop, Credentials credentials,
                Encryption tls);

  // Before `listen` or `connect`.
  void set_group_id(std::string id) { credentials_.group_id = std::move(id); }
  // Before `listen`. A dialer must then have dialled the listener's own port, and one of `hosts` if there are
  // any. That does not hold under TLS, where a relay gains nothing.
  void refuse_relays(std::vector<std::string> hosts);
  // Calls back for each connection that passes.
  std::unique_ptr<Listener> listen(Transport& transport, const Endpoint& where, OnHandshake on_handshake);
  // Calls back once, unless `close` comes first. With an incarnation, no other agent will do.
  void connect(Transport& transport, const Endpoint& where, Purpose purpose, OnHandshake on_handshake,
               std::uint64_t incarnation = 0, std::uint64_t lane_of = 0);
  // Drops the handshakes that are under way, and makes no more.
  void close();

 private:
  struct Dial;

  void dial(const std::shared_ptr<Dial>& order);
  void dial_again(const std::shared_ptr<Dial>& order);
  void begin(std::unique_ptr<Connection> connection, HandshakeLimiter& limiter, Role role, Purpose purpose,
             Approach approach, OnHandshake on_handshake);
  void forget(const std::shared_ptr<HandshakeDriver>& handshake);

  const std::shared_ptr<rpc::Engine> engine_;
  core::EventLoop& loop_;
  Credentials credentials_;
  const Encryption tls_;
  const std::shared_ptr<HandshakeLimiter> dialled_;
  std::optional<std::vector<std::string>> own_hosts_;

  std::mutex mutex_;
  std::unordered_set<std::shared_ptr<HandshakeDriver>> handshakes_;
  bool closed_ = false;
};

}  // namespace tensorcall::agents
