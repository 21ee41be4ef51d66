#include "agents/membership/membership.h"

#include <pthread.h>

#include <fmt/core.h>

#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

// Taken in before the parts step, so that a burst costs few steps and cannot put them off for ever. A step
// may look at every link, so each link adds one.
constexpr std::size_t kEventsPerStep = 256;

}  // namespace

Membership::Membership(MembershipContext context, Joined joined)
    : context_(std::move(context)), listener_(std::move(joined.listener)) {
  roster_to_relay_ = std::move(joined.roster_to_relay);
  context_.roster.set_home(joined.home);
  for (const MemberInfo& info : joined.members) context_.list(info);
  coordinator_.begin();
  follower_.feed().begin(joined.position, std::move(joined.relay));
  for (const auto& [link, rank] : joined.links) {
    const MemberInfo* member = context_.roster.at(rank);
    if (member == nullptr) throw JoinError("rank 0 sent a roster without itself");
    links_[link] = {member->incarnation};
    linked_.insert(member->incarnation);
    context_.rank == 0 ? coordinator_.add_founding_follower(link, *member) : follower_.follow_founder(link);
  }
  context_.peers.introduce(context_.rank,
                           [this, events = context_.events, own_rank = context_.rank](int rank) {
                             wire::DialBack request;
                             request.from_rank = own_rank;
                             request.to_rank = rank;
                             events->post([this, request] { relay(request); });
                           });
}

Membership::~Membership() {
  stop();
  listener_.reset();
  context_.events->close();
  if (end_) say_goodbye();
}

void Membership::say_goodbye() {
  if (follower_.link()) return send(*follower_.link(), control(&wire::Control::__set_leave));
  if (!coordinator_.is_in_charge()) return;
  wire::Roster news;
  news.members.push_back(to_wire(context_.self()));
  news.members[0].state = wire::MemberState::LEFT;
  for (const auto& [link, follower] : coordinator_.followers())
    send(*link, control(&wire::Control::__set_roster, news));
}

void Membership::start() {
  try {
    thread_ = std::thread([this] { run(); });
  } catch (const std::system_error&) {
    throw Error("cannot start a thread for the agent (see ulimit -u)");
  }
}

void Membership::shutdown(core::Time deadline, IdleCheck& check) {
  context_.events->post([this, &check] {
    shutdown_.arrive(check);
    follower_.arrive();
  });
  core::Interruption::wait(
      deadline, [&](core::Time until) { return ended_.wait_until(until) == std::future_status::ready; });
  stop();
  if (end_) throw TimeoutError("shutdown timed out: " + shutdown_.describe_delay());
  ended_.get();
}

void Membership::run() {
  ::pthread_setname_np(::pthread_self(), "tc-group");
  while (end_ && !is_stopping_) {
    core::Time next = step();
    if (shutdown_.are_over()) return finish();
    const std::size_t most = kEventsPerStep + links_.size();
    for (std::size_t taken = 0; taken != most && end_; ++taken, next = core::Time()) {
      const std::optional<Event> event = context_.events->take(next);
      if (!event) break;
      try {
        on_event(*event);
      } catch (const Error& error) {
        if (event->from) event->from->close(error.what());
      }
    }
  }
}

void Membership::stop() {
  if (!thread_.joinable()) return;
  context_.events->post([this] { is_stopping_ = true; });
  thread_.join();
}

core::Time Membership::step() {
  follower_.step();
  release_dial_backs();
  coordinator_.step(follower_.is_most_senior());
  const core::Time next = elastic_join_.step();
  return std::min({next, detect_failures(), shutdown_.step(), coordinator_.next_step()});
}

core::Time Membership::detect_failures() {
  if (core::Clock::now() < failure_detector_.rests_until()) return failure_detector_.rests_until();
  std::vector<const MemberInfo*> wanted = follower_.wanted();
  if (coordinator_.is_in_charge()) std::ranges::copy(coordinator_.missing(), std::back_inserter(wanted));
  return failure_detector_.step(wanted, linked_);
}

void Membership::finish() {
  for (const int rank : context_.roster.absent())
    context_.logger().log(LogLevel::warning, "rank {} left without shutdown", rank);
  std::set<LinkPtr> links;
  for (const auto& [link, follower] : coordinator_.followers()) links.insert(link);
  context_.events->dismiss(std::move(links), control(&wire::Control::__set_finished));
  std::exchange(end_, {})->set_value();
}

void Membership::on_event(const Event& event) {
  const LinkPtr& link = event.from;
  if (event.task) {
    event.task();
  } else if (event.opened) {
    on_opened(link, *event.opened);
  } else if (event.closed) {
    if (const auto gone = links_.extract(link)) linked_.erase(linked_.find(gone.mapped().incarnation));
    follower_.on_closed(link, *event.closed);
    coordinator_.on_closed(link);
  } else if (link == follower_.link() || event.message.__isset.finished) {
    on_coordinators_message(event.message);
  } else if (links_.contains(link)) {
    on_followers_message(link, event.message);
  } else {
    on_relay_message(link, event.message);
  }
}

// Whichever end has dialled, the junior follows. One that is not known yet says who it is.
void Membership::on_opened(const LinkPtr& link, const ControlPeer& control_peer) {
  if (control_peer.is_for_roster) return;
  if (links_.emplace(link, control_peer).second) linked_.insert(control_peer.incarnation);
  const MemberInfo* member = context_.roster.with_incarnation(control_peer.incarnation);
  if (link == follower_.link() || member == nullptr || !is_senior(*member, context_.self())) return;
  if (member->state == MemberState::left || !follower_.offer(link, MemberInfo(*member)))
    link->close("this member follows a more senior one");
}

void Membership::on_coordinators_message(const wire::Control& message) {
  if (message.__isset.roster) {
    follower_.on_roster(follower_.link(), message.roster);
  } else if (message.__isset.fetch_roster) {
    follower_.feed().on_new_relay(message.fetch_roster);
  } else if (message.__isset.roster_due) {
    follower_.feed().on_due(message.roster_due.version);
  } else if (message.__isset.ping) {
    send(*follower_.link(), control(&wire::Control::__set_pong));
  } else if (message.__isset.dial_back) {
    early_dial_backs_.push_back(message.dial_back);
    release_dial_backs();
  } else if (message.__isset.round) {
    shutdown_.on_round(message.round.number);
  } else if (message.__isset.finished) {
    std::exchange(end_, {})->set_value();
  } else if (message.__isset.refusal) {
    const std::string reason = "this agent has been put out of its group: " + message.refusal.reason;
    context_.logger().log(LogLevel::error, "{}", reason);
    context_.rendezvous.engine->close(reason);
    std::exchange(end_, {})->set_exception(std::make_exception_ptr(PeerLostError(reason)));
  }
}

void Membership::on_followers_message(const LinkPtr& link, const wire::Control& message) {
  if (message.__isset.resume) {
    coordinator_.on_resume(link, message.resume);
  } else if (message.__isset.arrived) {
    coordinator_.on_arrived(link);
  } else if (message.__isset.leave) {
    coordinator_.on_leave(link);
  } else if (message.__isset.quiet) {
    shutdown_.on_quiet(link, message.quiet);
  } else if (message.__isset.dial_back) {
    relay(message.dial_back);
  } else if (message.__isset.join && context_.rank == 0) {
    elastic_join_.on_join(link, message.join, links_.at(link));
  } else if (message.__isset.join_timing_out) {
    elastic_join_.on_join_timing_out(link);
  } else if (message.__isset.pong) {
    elastic_join_.on_pong(link);
  } else if (message.__isset.roster_wanted) {
    coordinator_.on_relay_failed(link, message.roster_wanted.position.since);
  }
}

void Membership::on_relay_message(const LinkPtr& link, const wire::Control& message) {
  if (message.__isset.roster && follower_.feed().is_relay(link)) {
    follower_.on_roster(link, message.roster);
  } else if (message.__isset.roster_wanted && message.roster_wanted.__isset.position) {
    follower_.feed().on_wanted(link, message.roster_wanted.position);
  } else if (message.__isset.roster_wanted && !roster_to_relay_.empty()) {
    link->send_control(roster_to_relay_);
  }
}

void Membership::on_lost(MemberInfo member, const std::string& reason) {
  context_.logger().log(LogLevel::info, "rank {} ({}) is lost: {}", member.rank, member.name, reason);
  member.state = MemberState::lost;
  coordinator_.decide(member);
}

// A request goes to the coordinator and from there to its member, and a refusal comes back the same way.
void Membership::relay(wire::DialBack request) {
  const bool is_refusal = !request.refusal.empty();
  const auto refuse = [request](std::string reason) {
    wire::DialBack answer;
    answer.from_rank = request.to_rank;
    answer.to_rank = request.from_rank;
    answer.refusal = std::move(reason);
    return answer;
  };
  if (request.to_rank != context_.rank) {
    const LinkPtr link = request.from_rank == context_.rank && follower_.link()
                             ? follower_.link()
                             : coordinator_.link_to(request.to_rank);
    request.roster_version = coordinator_.roster_version();
    if (link) return send(*link, control(&wire::Control::__set_dial_back, request));
    if (!is_refusal) relay(refuse("no coordinator has a link to it"));
  } else if (!is_refusal) {
    context_.peers.dial_back(request.from_rank, [this, events = context_.events, refuse](std::string reason) {
      events->post([this, answer = refuse(std::move(reason))] { relay(answer); });
    });
  } else if (context_.peers.knows(request.from_rank)) {
    context_.peers.on_no_dial_back(request.from_rank, request.refusal);
  }
}

// Those of an earlier coordinator are dropped. Their senders ask again.
void Membership::release_dial_backs() {
  const std::int64_t version = follower_.feed().version();
  if (context_.options().elastic && version == 0) early_dial_backs_.clear();
  for (; !early_dial_backs_.empty() && early_dial_backs_.front().roster_version <= version;
       early_dial_backs_.pop_front())
    relay(early_dial_backs_.front());
}

}  // namespace tensorcall::agents
