// Opens an authenticated connection to a member, over the first transport that works. Thread-safe.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "agents/auth/authenticator.h"
#include "agents/peers/roster.h"

namespace tensorcall::agents {

struct Dialled {
  // Without a connection if every transport refused.
  HandshakeResult result;
  std::string transport;
  // By transport.
  std::map<std::string, std::string> refusals;
  // The member's machine answered, and the member is not there: it has most likely exited.
  bool is_absent = false;
};

class Dialler {
 public:
  // `transports` are in order of preference.
  Dialler(std::shared_ptr<rpc::Engine> engine, std::shared_ptr<Authenticator> authenticator,
          std::vector<std::shared_ptr<Transport>> transports, Purpose purpose);

  // Calls back once, as an urgent task, unless the agent leaves first. No host of `member` may be empty.
  void dial(MemberInfo member, std::function<void(Dialled)> on_dialled) const;

 private:
  struct Means;
  class Attempt;

  std::shared_ptr<const Means> means_;
};

// Such as "shm: the peer runs as another user; tcp: ...".
std::string describe(const std::map<std::string, std::string>& refusals);

}  // namespace tensorcall::agents
