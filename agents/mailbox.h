// Brings the messages of control links to the one thread that is in `join` or `shutdown`, so that both
// protocols read as plain sequential code.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "agents/authenticator.h"
#include "agents/roster.h"
#include "serde/control_types.h"

namespace tensorcall::agents {

struct Letter {
  std::shared_ptr<rpc::Link> from;
  // If the link has closed, the reason. Nothing follows it.
  std::optional<std::string> closed;
  wire::Control message;
};

class Mailbox : public std::enable_shared_from_this<Mailbox> {
 public:
  // Makes a control link of an authenticated connection. From any thread.
  std::shared_ptr<rpc::Link> open(rpc::Engine& engine, Admission admission);
  // Returns nothing if the deadline comes first.
  std::optional<Letter> take(core::Time deadline);

 private:
  struct Sealed {
    std::shared_ptr<rpc::Link> from;
    bool closed = false;
    std::string text;
  };

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::deque<Sealed> letters_;
};

void send(rpc::Link& link, const wire::Control& message);

wire::Member to_wire(int rank, const Member& member);
Member from_wire(const wire::Member& member);

}  // namespace tensorcall::agents
