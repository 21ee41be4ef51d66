// The input of the membership's thread: events on control links, and tasks that other threads post.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "agents/auth/authenticator.h"
#include "agents/membership/control_codec.h"
#include "agents/peers/roster.h"

namespace tensorcall::agents {

using LinkPtr = std::shared_ptr<rpc::Link>;

// What the handshake has told about a control link's other end.
struct ControlPeer {
  std::uint64_t incarnation = 0;
  std::string remote_host;
  // The link is between a relay and a member that it serves, and carries only the roster.
  bool is_for_roster = false;
};

// Either a task, or a link with one of `opened`, `message` and `closed`.
struct Event {
  LinkPtr from;
  // A link's first event.
  std::optional<ControlPeer> opened;
  wire::Control message;
  // The message as it came.
  std::string bytes;
  // A link's last event, with the reason.
  std::optional<std::string> closed;
  std::function<void()> task;
};

class EventQueue : public std::enable_shared_from_this<EventQueue> {
 public:
  // From any thread. `open` makes a control link of an authenticated connection.
  LinkPtr open(rpc::Engine& engine, HandshakeResult result);
  void post(std::function<void()> task);
  // Drops what is there and what is still to come.
  void close();

  // Returns nothing if the deadline comes first. With `only`, the events of other links stay queued.
  std::optional<Event> take(core::Time deadline, const LinkPtr& only = {});
  // These are taken next, in their order.
  void put_back(std::vector<Event> events);
  // Sends a last message, and waits a little for the other ends to close, since closing first could discard
  // it.
  void dismiss(std::set<LinkPtr> links, const wire::Control& message);

 private:
  void put(Event event);

  std::mutex mutex_;
  std::condition_variable delivered_;
  std::deque<Event> events_;
  bool closed_ = false;
};

// Such as `control(&wire::Control::__set_ping, {})`.
template <class Body>
wire::Control control(void (wire::Control::*set)(const Body&), const std::type_identity_t<Body>& body = {}) {
  wire::Control message;
  (message.*set)(body);
  return message;
}

void send(rpc::Link& link, const wire::Control& message);
wire::Control refusal(const std::string& reason, bool timed_out = false);

wire::Member to_wire(const MemberInfo& info);
// Throws SerializationError for an impossible one.
MemberInfo from_wire(const wire::Member& member);
std::vector<MemberInfo> from_wire(const wire::Roster& roster);

}  // namespace tensorcall::agents
