#include "agents/membership/roster_tree.h"

#include "agents/membership/relay_link.h"

namespace tensorcall::agents {

constexpr Duration kPausePerFollower = std::chrono::microseconds(10);
constexpr Duration kLongestPauseBetweenUpdates = std::chrono::milliseconds(100);

void RosterTree::begin() {
  const auto own_incarnation = static_cast<std::int64_t>(context_.self().incarnation);
  log_.restart(context_.options().elastic ? own_incarnation : 0, 1);
  version_before_update_ = log_.version();
}

Duration RosterTree::pause() const noexcept {
  if (!uses_relays()) return {};
  return std::min(kPausePerFollower * std::ssize(nodes_), kLongestPauseBetweenUpdates);
}

void RosterTree::record(const std::set<int>& changed) {
  if (!changed.empty()) log_.record(log_.version() + 1, changed);
}

void RosterTree::add(const LinkPtr& link, const MemberInfo& member) {
  insert(link, member, version_before_update_);
}

void RosterTree::add_with_whole(const LinkPtr& link, const MemberInfo& member) {
  catch_up(nodes_.at(insert(link, member, 0)));
}

void RosterTree::add_newcomer(const LinkPtr& link, const MemberInfo& member) {
  const Place place = insert(link, member, 0);
  if (!give_relay(place)) catch_up(nodes_.at(place));
}

// It gets the update too, which may undo one that has crossed its request.
void RosterTree::add_with_entries(const LinkPtr& link, const MemberInfo& member, const std::set<int>& ranks) {
  add(link, member);
  std::string& bytes = encoded_entries_[ranks];
  if (bytes.empty()) bytes = log_.encode_entries(ranks);
  link->send_control(bytes);
}

void RosterTree::send_update() {
  encoded_entries_.clear();
  if (std::exchange(version_before_update_, log_.version()) == log_.version()) return;
  int roots = 0;
  for (const Place place : std::vector(without_relay_.begin(), without_relay_.end())) {
    Node& node = nodes_.at(place);
    catch_up(node);
    if (!node.can_be_dialled || ++roots > kServedPerRelay) give_relay(place);
  }
  if (!check_) schedule_check();
}

void RosterTree::remove(const LinkPtr& link) {
  const auto place = places_.extract(link);
  if (!place) return;
  const Node node = std::move(nodes_.extract(place.mapped()).mapped());
  without_relay_.erase(place.mapped());
  relays_with_room_.erase(place.mapped());
  if (const auto relay = node.relay ? nodes_.find(*node.relay) : nodes_.end(); relay != nodes_.end()) {
    --relay->second.served;
    relays_with_room_.insert(relay->first);
  }
}

void RosterTree::on_relay_failed(const LinkPtr& link, std::int64_t version) {
  const auto place = places_.find(link);
  if (place == places_.end() || !without_relay_.insert(place->second).second) return;
  Node& node = nodes_.at(place->second);
  node.relay.reset();
  node.version = version;
  node.next_try_at_a_relay = core::after(node.backoff.next());
  catch_up(node);
}

void RosterTree::step() {
  if (core::Clock::now() < next_step()) return;
  wire::RosterDue due;
  due.version = std::exchange(check_, {})->version;
  const std::string bytes = encode_control(control(&wire::Control::__set_roster_due, due));
  for (const auto& [place, node] : nodes_) {
    if (node.relay && node.version <= due.version) node.link->send_control(bytes);
  }
  if (log_.version() != due.version) schedule_check();
}

bool RosterTree::uses_relays() const noexcept {
  return context_.options().elastic && nodes_.size() >= kLargestUnrelayedGroup;
}

RosterTree::Place RosterTree::insert(const LinkPtr& link, const MemberInfo& member, std::int64_t version) {
  remove(link);
  const Place place = places_[link] = next_place_++;
  nodes_[place] = {link, member.rank, member.can_be_dialled(), version};
  without_relay_.insert(place);
  if (member.can_be_dialled()) relays_with_room_.insert(place);
  return place;
}

// The oldest relay with room keeps the tree shallow.
bool RosterTree::give_relay(Place place) {
  Node& node = nodes_.at(place);
  if (!uses_relays() || core::Clock::now() < node.next_try_at_a_relay) return false;
  if (relays_with_room_.empty() || *relays_with_room_.begin() >= place) return false;
  node.relay = *relays_with_room_.begin();
  Node& relay = nodes_.at(*node.relay);
  if (++relay.served == kServedPerRelay) relays_with_room_.erase(*node.relay);
  without_relay_.erase(place);
  wire::FetchRoster order;
  order.relay = to_wire(*context_.roster.at(relay.rank));
  order.__isset.position = true;
  order.position.coordinator = log_.coordinator();
  order.position.since = std::exchange(node.version, log_.version());
  order.position.version = log_.version();
  send(*node.link, control(&wire::Control::__set_fetch_roster, order));
  return true;
}

void RosterTree::catch_up(Node& node) {
  if (node.version == log_.version()) return;
  node.link->send_control(log_.encode_since(std::exchange(node.version, log_.version())));
}

void RosterTree::schedule_check() {
  if (without_relay_.size() != nodes_.size())
    check_ = {core::after(relay_timeout(context_.options())), log_.version()};
}

}  // namespace tensorcall::agents
