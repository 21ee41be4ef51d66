// Makes connections that have passed the handshake, over any transport. No other kind reaches the rest of the
// agent. Thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_set>

#include <tensorcall/transport.h>

#include "agents/handshake.h"
#include "core/event_loop.h"
#include "rpc/engine.h"

namespace tensorcall::agents {

struct Admission {
  // Null if the attempt failed.
  std::unique_ptr<Connection> connection;
  int rank = -1;
  rpc::Terms terms;
  std::uint64_t incarnation = 0;
  Purpose purpose = Purpose::calls;

  std::string refusal;
  // Trying again is of no use.
  bool final = false;
  // The machine answered, and nobody of this group listens there.
  bool is_absent = false;
};

class Authenticator : public std::enable_shared_from_this<Authenticator> {
 public:
  // Called on any thread, and must not block.
  using OnAdmission = std::function<void(Admission)>;

  Authenticator(std::shared_ptr<rpc::Engine> engine, core::EventLoop& loop, Credentials credentials);

  // Calls back for each connection that passes.
  std::unique_ptr<Listener> listen(Transport& transport, const Endpoint& where, OnAdmission on_admission);
  // Calls back once, unless `close` comes first.
  void connect(Transport& transport, const Endpoint& where, Purpose purpose, OnAdmission on_admission);
  // Drops the attempts that are under way, and makes no more.
  void close();

 private:
  class Attempt;

  void begin(std::unique_ptr<Connection> connection, Role role, Purpose purpose, OnAdmission on_admission);
  void forget(const std::shared_ptr<Attempt>& attempt);

  const std::shared_ptr<rpc::Engine> engine_;
  core::EventLoop& loop_;
  const Credentials credentials_;

  std::mutex mutex_;
  std::unordered_set<std::shared_ptr<Attempt>> attempts_;
  bool closed_ = false;
};

}  // namespace tensorcall::agents
