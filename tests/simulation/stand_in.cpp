#include "tests/simulation/stand_in.h"

#include <fmt/core.h>

#include "agents/config/validate_options.h"
#include "agents/membership/event_queue.h"
#include "rpc/message/failure.h"

namespace tensorcall::simulation {

using agents::control;

namespace {

constexpr std::size_t kRecentMessages = 64;
constexpr int kRanksPerMachine = 8;

}  // namespace

std::shared_ptr<const Crowd::Message> Crowd::decode(std::string_view bytes) {
  for (const auto& recent : recent_) {
    if (recent->bytes == bytes) return recent;
  }
  auto message = std::make_shared<Message>(Message{std::string(bytes), agents::decode_control(bytes)});
  if (!message->control.__isset.roster) return message;
  for (const wire::Member& member : message->control.roster.members) {
    if (member.state != wire::MemberState::PRESENT) message->absent.push_back(member.rank);
  }
  if (recent_.size() == kRecentMessages) recent_.pop_back();
  return recent_.emplace_front(std::move(message));
}

const std::string& Crowd::merge(const std::vector<std::shared_ptr<const Message>>& updates,
                                std::int64_t since) {
  wire::Roster merged;
  merged.__set_position(updates.back()->control.roster.position);
  merged.is_whole = since < updates.front()->control.roster.position.version;
  merged.position.since = merged.is_whole ? 0 : since;
  std::string& bytes = merged_[{merged.position.coordinator, merged.position.since, merged.position.version}];
  if (!bytes.empty()) return bytes;
  std::map<int, const wire::Member*> entries;
  for (const auto& update : updates) {
    if (update->control.roster.position.version <= merged.position.since) continue;
    for (const wire::Member& member : update->control.roster.members) entries[member.rank] = &member;
  }
  for (const auto& [rank, member] : entries) merged.members.push_back(*member);
  return bytes = agents::encode_control(control(&wire::Control::__set_roster, merged));
}

// A handshake, and then control messages. It answers each heartbeat with one of its own.
class StandIn::Link : public std::enable_shared_from_this<Link> {
 public:
  Link(StandIn& owner, Use use, std::unique_ptr<Connection> connection, agents::Handshake handshake)
      : use(use), owner_(owner), connection_(std::move(connection)), handshake_(std::move(handshake)) {}

  int peer_rank() const noexcept { return handshake_.peer_rank(); }
  bool is_for_calls() const noexcept {
    return use == Use::accepted && handshake_.peer_purpose() == agents::Purpose::calls;
  }
  bool is_for_control() const noexcept {
    return use != Use::accepted || handshake_.peer_purpose() == agents::Purpose::control;
  }

  void send(const wire::Control& message) { send_bytes(agents::encode_control(message)); }

  void send_bytes(std::string_view bytes) {
    serde::Preamble preamble{.kind = serde::Kind::control, .id = ++messages_sent_};
    Frame frame;
    rpc::encode_bytes(bytes, preamble, frame);
    transmit(preamble, frame);
  }

  void close() {
    const LinkPtr self = shared_from_this();
    connection_.reset();
    std::erase(owner_.links_, self);
  }

  void pump() {
    const LinkPtr self = shared_from_this();
    const Connection::Waker waker = [weak = weak_from_this()] {
      if (const LinkPtr link = weak.lock()) link->pump();
    };
    try {
      greet();
      while (connection_) {
        if (Frame frame; connection_->receive(frame, {}) == Connection::Step::frame) {
          take(frame);
        } else if (!connection_->arm(waker).now) {
          return;
        }
      }
    } catch (const PeerLostError&) {
      close();
      owner_.on_closed(use, self);
    }
  }

  const Use use;

 private:
  void greet() {
    const std::optional<std::string> greeting = handshake_.take_message();
    if (!greeting) return;
    Frame frame;
    frame.head.append(std::as_bytes(std::span(*greeting)));
    connection_->send(frame, false);
  }

  void take(const Frame& frame) {
    if (!handshake_.done()) {
      handshake_.receive({reinterpret_cast<const char*>(frame.head.data()), frame.head.size()});
      greet();
      if (handshake_.done()) owner_.on_open(shared_from_this());
    } else if (serde::read_preamble(frame).kind == serde::Kind::control) {
      owner_.on_message(shared_from_this(), owner_.crowd_.decode(rpc::bytes_of(frame)));
    } else {
      Frame heartbeat;
      heartbeat.head.resize(sizeof(serde::Preamble));
      transmit({.kind = serde::Kind::heartbeat}, heartbeat);
    }
  }

  void transmit(serde::Preamble preamble, Frame& frame) {
    serde::write_preamble(preamble, frame);
    if (connection_) connection_->send(frame, false);
  }

  StandIn& owner_;
  std::unique_ptr<Connection> connection_;
  agents::Handshake handshake_;
  std::uint64_t messages_sent_ = 0;
};

StandIn::StandIn(Crowd& crowd, int rank)
    : crowd_(crowd), self_{{rank, fmt::format("worker{}", rank), (kernel::random().next() >> 8) + 1}} {}

// Its entry is as large and as random as that of an agent with TCP and shared memory.
void StandIn::join(Duration delay) {
  crowd_.host.run_at(kernel::now() + delay, [this] {
    if (crowd_.relays == Relays::few ? self_.rank % 4 == 0 : crowd_.relays != Relays::dial_only) {
      listener_ = crowd_.host.listen({}, [this](std::unique_ptr<Connection> connection) {
        open(Use::accepted, std::move(connection), {});
      });
      const int machine = self_.rank / kRanksPerMachine;
      self_.endpoints[crowd_.host.name()] = {fmt::format("10.0.{}.{}", machine / 256, machine % 256),
                                             listener_->endpoint().port};
      self_.endpoints["local"] = {
          fmt::format("tensorcall-{:016x}{:016x}", kernel::random().next(), kernel::random().next())};
    }
    if (crowd_.relays == Relays::unreachable) listener_.reset();
    find_coordinator();
  });
}

void StandIn::shut_down() {
  crowd_.host.run_at(kernel::now(), [this] {
    if (!crowd_.options.elastic) return to_coordinator_->send(control(&wire::Control::__set_arrived));
    to_coordinator_->send(control(&wire::Control::__set_leave));
    has_shut_down_ = true;
    close_everything();
  });
}

void StandIn::die() {
  is_dead_ = true;
  crowd_.host.run_at(kernel::now(), [this] { close_everything(); });
}

void StandIn::dial(Use use, const Endpoint& where) {
  crowd_.host.connect(where,
                      [this, use, where](std::unique_ptr<Connection> connection, const Refusal& /*refusal*/) {
                        connection ? open(use, std::move(connection), where) : on_closed(use, nullptr);
                      });
}

void StandIn::open(Use use, std::unique_ptr<Connection> connection, const Endpoint& dialled) {
  const Options& options = crowd_.options;
  const agents::Credentials credentials{
      options.token,
      agents::group_id(use == Use::joining ? "rendezvous" : "calls", options),
      self_.rank,
      {options.credit_bytes, options.limits, options.heartbeat_timeout},
      self_.incarnation};
  const agents::Role role = use == Use::accepted ? agents::Role::acceptor : agents::Role::dialer;
  const auto purpose = use == Use::fetching ? agents::Purpose::roster : agents::Purpose::control;
  const auto link = std::make_shared<Link>(
      *this, use, std::move(connection), agents::Handshake(role, credentials, purpose, {.dialled = dialled}));
  links_.push_back(link);
  link->pump();
}

void StandIn::on_open(const LinkPtr& link) {
  if (link->use == Use::joining) {
    wire::Join join;
    join.member = agents::to_wire(self_);
    join.world_size = crowd_.options.elastic ? -1 : crowd_.options.world_size;
    to_coordinator_ = link;
    link->send(control(&wire::Control::__set_join, join));
  } else if (link->use == Use::fetching) {
    if (!order_) return link->close();
    to_relay_ = link;
    wire::RosterWanted request;
    if (order_->__isset.position) request.__set_position(order_->position);
    link->send(control(&wire::Control::__set_roster_wanted, request));
  } else if (link->is_for_control() && link->peer_rank() < self_.rank) {
    follow(link);
  } else if (link->is_for_calls()) {
    ++crowd_.dials_back;
  }
}

void StandIn::on_message(const LinkPtr& link, const std::shared_ptr<const Crowd::Message>& message) {
  const wire::Control& body = message->control;
  if (body.__isset.roster) {
    on_roster(link, message);
  } else if (body.__isset.fetch_roster) {
    order_ = body.fetch_roster;
    if (self_.rank == crowd_.asks_to_be_dialled) ask_to_be_dialled();
    dial(Use::fetching, agents::from_wire(body.fetch_roster.relay).endpoints.at(crowd_.host.name()));
  } else if (body.__isset.roster_wanted) {
    on_roster_wanted(link, body.roster_wanted);
  } else if (body.__isset.roster_due) {
    if (roster_version() < body.roster_due.version) give_relay_up();
  } else if (body.__isset.dial_back) {
    kernel::fail(fmt::format("membership: rank {} does not dial back: {}", body.dial_back.from_rank,
                             body.dial_back.refusal));
  } else if (body.__isset.round) {
    wire::Quiet quiet;
    quiet.round = body.round.number;
    link->send(control(&wire::Control::__set_quiet, quiet));
  } else if (body.__isset.finished) {
    has_shut_down_ = true;
    close_everything();
  } else {
    kernel::fail(
        fmt::format("membership: rank {} gets an unexpected message. {}", self_.rank, body.refusal.reason));
  }
}

void StandIn::on_roster(const LinkPtr& link, const std::shared_ptr<const Crowd::Message>& message) {
  const wire::Roster& roster = message->control.roster;
  if (roster.__isset.position && !take_update(message)) return;
  if (link->use == Use::fetching && !roster.__isset.position) link->close();
  if (admitted_by_ == -1 && !crowd_.options.elastic) {
    if (std::ssize(roster.members) != crowd_.options.world_size ||
        agents::from_wire(roster.members[self_.rank]).incarnation != self_.incarnation)
      kernel::fail(fmt::format("membership: rank {} gets a wrong roster", self_.rank));
    first_roster_ = message;
    if (roster.is_relayed) to_coordinator_->send(control(&wire::Control::__set_roster_received));
  }
  if (admitted_by_ == -1 && crowd_.relays == Relays::dying && self_.rank % 10 == 3) die();
  admitted_by_ = to_coordinator_->peer_rank();
  for (const std::int32_t rank : message->absent) {
    const auto place = std::ranges::lower_bound(absent_, rank);
    if (place == absent_.end() || *place != rank) absent_.insert(place, rank);
  }
}

std::int64_t StandIn::roster_version() const noexcept {
  return updates_.empty() ? 0 : updates_.back()->control.roster.position.version;
}

// Returns whether it is news.
bool StandIn::take_update(const std::shared_ptr<const Crowd::Message>& message) {
  const wire::RosterPosition& position = message->control.roster.position;
  if (position.since > roster_version())
    kernel::fail(fmt::format("membership: rank {} has missed an update of the roster", self_.rank));
  if (position.version <= roster_version()) return false;
  if (position.since == 0) updates_.clear();
  updates_.push_back(message);
  if (to_coordinator_->peer_rank() == 0)
    crowd_.latest_version = std::max(crowd_.latest_version, position.version);
  serve_updates();
  return true;
}

void StandIn::on_roster_wanted(const LinkPtr& link, const wire::RosterWanted& request) {
  if (crowd_.relays == Relays::hanging_up) return link->close();
  if (crowd_.relays == Relays::silent) return;
  if (!request.__isset.position) return link->send_bytes(first_roster_->bytes);
  served_.emplace_back(link, request.position);
  serve_updates();
}

void StandIn::serve_updates() {
  for (auto& [link, wanted] : served_) {
    if (roster_version() >= wanted.version && roster_version() > wanted.since)
      link->send_bytes(crowd_.merge(updates_, std::exchange(wanted.since, roster_version())));
  }
}

// The requests reach them before the news of this member does.
void StandIn::ask_to_be_dialled() {
  for (const int rank : crowd_.asked_to_dial) {
    wire::DialBack request;
    request.from_rank = self_.rank;
    request.to_rank = rank;
    to_coordinator_->send(control(&wire::Control::__set_dial_back, request));
  }
}

void StandIn::give_relay_up() {
  if (!std::exchange(order_, {}) || !to_coordinator_) return;
  if (to_relay_) std::exchange(to_relay_, {})->close();
  wire::RosterWanted request;
  request.__isset.position = roster_version() != 0;
  request.position.since = roster_version();
  to_coordinator_->send(control(&wire::Control::__set_roster_wanted, request));
}

void StandIn::leave_tree() {
  order_.reset();
  updates_.clear();
  if (to_relay_) std::exchange(to_relay_, {})->close();
  for (const auto& [link, wanted] : std::exchange(served_, {})) link->close();
}

// `link` is null if nothing listened.
void StandIn::on_closed(Use use, const LinkPtr& link) {
  if (use == Use::fetching) return give_relay_up();
  if (link != to_coordinator_ && (to_coordinator_ || use == Use::accepted)) return;
  leave_tree();
  const bool was_following = std::exchange(to_coordinator_, {}) != nullptr;
  const Duration pause = was_following ? Duration() : backoff_.next_jittered(kernel::random().next());
  crowd_.host.run_at(kernel::now() + pause, [this] { find_coordinator(); });
}

void StandIn::find_coordinator() {
  if (to_coordinator_ || is_dead_ || has_shut_down_) return;
  if (admitted_by_ == -1)
    return dial(Use::joining, {"rank0", static_cast<std::uint16_t>(crowd_.options.rendezvous_port)});
  dial(Use::resuming, crowd_.successors_roster->at(1)->endpoints.at(crowd_.host.name()));
}

void StandIn::follow(const LinkPtr& link) {
  if (const LinkPtr earlier = std::exchange(to_coordinator_, link)) earlier->close();
  leave_tree();
  wire::Resume resume;
  resume.member = agents::to_wire(self_);
  resume.number = ++resumes_;
  resume.digest = static_cast<std::int64_t>(crowd_.successors_roster->digest());
  resume.absent = absent_;
  link->send(control(&wire::Control::__set_resume, resume));
}

void StandIn::close_everything() {
  listener_.reset();
  while (!links_.empty()) links_.back()->close();
}

}  // namespace tensorcall::simulation
