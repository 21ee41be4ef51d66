#include "tests/simulation/stand_in.h"

#include <fmt/core.h>

#include "agents/config/validate_options.h"
#include "agents/membership/event_queue.h"
#include "rpc/message/failure.h"

namespace tensorcall::simulation {

using agents::control;

namespace {

constexpr std::size_t kRecentMessages = 16;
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

// A handshake, and then control messages. It answers each heartbeat with one of its own.
class StandIn::Link : public std::enable_shared_from_this<Link> {
 public:
  Link(StandIn& owner, Use use, std::unique_ptr<Connection> connection, agents::Handshake handshake)
      : use(use), owner_(owner), connection_(std::move(connection)), handshake_(std::move(handshake)) {}

  int peer_rank() const noexcept { return handshake_.peer_rank(); }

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
void StandIn::join() {
  crowd_.host.run_at(kernel::now(), [this] {
    if (crowd_.relays != Relays::dial_only) {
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
  const auto link = std::make_shared<Link>(
      *this, use, std::move(connection),
      agents::Handshake(role, credentials, agents::Purpose::control, {.dialled = dialled}));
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
    link->send(control(&wire::Control::__set_roster_wanted));
  } else if (link->peer_rank() < self_.rank) {
    follow(link);
  }
}

void StandIn::on_message(const LinkPtr& link, const std::shared_ptr<const Crowd::Message>& message) {
  const wire::Control& body = message->control;
  if (body.__isset.roster) {
    on_roster(link, message);
  } else if (body.__isset.fetch_roster) {
    dial(Use::fetching, agents::from_wire(body.fetch_roster.relay).endpoints.at(crowd_.host.name()));
  } else if (body.__isset.roster_wanted) {
    on_roster_wanted(link);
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
  if (link->use == Use::fetching) link->close();
  const wire::Roster& roster = message->control.roster;
  if (admitted_by_ == -1 && !crowd_.options.elastic) {
    if (std::ssize(roster.members) != crowd_.options.world_size ||
        agents::from_wire(roster.members[self_.rank]).incarnation != self_.incarnation)
      kernel::fail(fmt::format("membership: rank {} gets a wrong roster", self_.rank));
    first_roster_ = message;
    if (roster.is_relayed) to_coordinator_->send(control(&wire::Control::__set_roster_received));
    if (crowd_.relays == Relays::dying && self_.rank % 10 == 3) die();
  }
  admitted_by_ = to_coordinator_->peer_rank();
  for (const std::int32_t rank : message->absent) {
    const auto place = std::ranges::lower_bound(absent_, rank);
    if (place == absent_.end() || *place != rank) absent_.insert(place, rank);
  }
}

void StandIn::on_roster_wanted(const LinkPtr& link) {
  if (crowd_.relays == Relays::hanging_up) return link->close();
  if (crowd_.relays != Relays::silent) link->send_bytes(first_roster_->bytes);
}

// `link` is null if nothing listened.
void StandIn::on_closed(Use use, const LinkPtr& link) {
  if (use == Use::fetching) return to_coordinator_->send(control(&wire::Control::__set_roster_wanted));
  if (link != to_coordinator_ && (to_coordinator_ || use == Use::accepted)) return;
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
