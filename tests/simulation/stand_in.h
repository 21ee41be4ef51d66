// Members that are light enough for thousands to fit in one process. Each has its own connections, port and
// incarnation, and speaks the real handshake and the real control messages. It has no thread, engine or
// roster, and takes no calls. All of them run on the thread of one host.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <tuple>
#include <vector>

#include <tensorcall/detail/backoff.h>

#include "agents/auth/handshake.h"
#include "agents/peers/roster.h"
#include "serde/control_types.h"
#include "tests/simulation/network.h"
#include "tests/simulation/scale.h"

namespace tensorcall::simulation {

// What the stand-ins share.
class Crowd {
 public:
  struct Message {
    std::string bytes;
    wire::Control control;
    // The ranks that its roster has as lost or left.
    std::vector<std::int32_t> absent;
  };

  Crowd(Host& host, Options options, Relays relays)
      : host(host), options(std::move(options)), relays(relays) {}

  // A message that many get is decoded once.
  std::shared_ptr<const Message> decode(std::string_view bytes);
  // One update for a member that has version `since`, from those that a relay has got.
  const std::string& merge(const std::vector<std::shared_ptr<const Message>>& updates, std::int64_t since);

  Host& host;
  const Options options;
  const Relays relays;
  // The roster of rank 1, which takes over from rank 0. It gives the stand-ins that rank's port, and their
  // digest.
  const agents::Roster* successors_roster = nullptr;
  // In an elastic group: the latest that any stand-in has got from rank 0's tree.
  std::int64_t latest_version = 0;
  // The stand-in of this rank asks those members to dial it, as soon as it is given a relay.
  int asks_to_be_dialled = -1;
  std::vector<int> asked_to_dial;
  std::size_t dials_back = 0;

 private:
  std::deque<std::shared_ptr<const Message>> recent_;
  std::map<std::tuple<std::int64_t, std::int64_t, std::int64_t>, std::string> merged_;
};

class StandIn {
 public:
  StandIn(Crowd& crowd, int rank);

  // These take effect on the host's thread.
  void join(Duration delay);
  void shut_down();
  void die();

  const Member& member() const noexcept { return self_; }
  bool is_dead() const noexcept { return is_dead_; }
  bool has_shut_down() const noexcept { return has_shut_down_; }
  // The rank of the coordinator that has last admitted it, or -1.
  int admitted_by() const noexcept { return admitted_by_; }
  std::size_t departures_heard() const noexcept { return absent_.size(); }
  std::int64_t roster_version() const noexcept;

 private:
  class Link;
  using LinkPtr = std::shared_ptr<Link>;

  enum class Use : std::uint8_t { joining, fetching, resuming, accepted };

  void dial(Use use, const Endpoint& where);
  void open(Use use, std::unique_ptr<Connection> connection, const Endpoint& dialled);
  void on_open(const LinkPtr& link);
  void on_message(const LinkPtr& link, const std::shared_ptr<const Crowd::Message>& message);
  void on_roster(const LinkPtr& link, const std::shared_ptr<const Crowd::Message>& message);
  bool take_update(const std::shared_ptr<const Crowd::Message>& message);
  void on_roster_wanted(const LinkPtr& link, const wire::RosterWanted& request);
  void serve_updates();
  void ask_to_be_dialled();
  void give_relay_up();
  void leave_tree();
  void on_closed(Use use, const LinkPtr& link);
  void find_coordinator();
  void follow(const LinkPtr& link);
  void close_everything();

  Crowd& crowd_;
  agents::MemberInfo self_;
  std::unique_ptr<Listener> listener_;
  std::vector<LinkPtr> links_;
  LinkPtr to_coordinator_;
  detail::Backoff backoff_{10ms, 5s};

  std::shared_ptr<const Crowd::Message> first_roster_;
  // The coordinator's order, until the relay has failed.
  std::optional<wire::FetchRoster> order_;
  LinkPtr to_relay_;
  // In an elastic group: the first roster and all updates since, and those whom it passes them on to.
  std::vector<std::shared_ptr<const Crowd::Message>> updates_;
  std::vector<std::pair<LinkPtr, wire::RosterPosition>> served_;
  std::vector<std::int32_t> absent_;
  int admitted_by_ = -1;
  std::int64_t resumes_ = 0;
  bool is_dead_ = false;
  bool has_shut_down_ = false;
};

}  // namespace tensorcall::simulation
