#include "agents/membership/membership.h"

#include <pthread.h>

#include <fmt/core.h>

#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

// Taken in before the parts step, so that a burst costs few steps and cannot put them off for ever.
constexpr int kLettersPerStep = 256;

}  // namespace

Membership::Membership(Seat seat, Joined joined)
    : seat_(std::move(seat)), listener_(std::move(joined.listener)) {
  seat_.roster.set_home(joined.home);
  for (const Listing& listing : joined.listings) seat_.list(listing);
  for (const auto& [link, rank] : joined.links) {
    const Listing* member = seat_.roster.at(rank);
    if (member == nullptr) throw JoinError("rank 0 sent a roster without itself");
    links_[link] = {member->incarnation};
    seat_.rank == 0 ? coordinator_.add_founding_follower(link, *member) : follower_.follow_founder(link);
  }
  seat_.peers.introduce(seat_.rank, [this, mailbox = seat_.mailbox, own_rank = seat_.rank](int rank) {
    wire::DialBack request;
    request.from_rank = own_rank;
    request.to_rank = rank;
    mailbox->post([this, request] { relay(request); });
  });
}

Membership::~Membership() {
  stop();
  listener_.reset();
  seat_.mailbox->close();
  if (end_) say_goodbye();
}

void Membership::say_goodbye() {
  if (follower_.link()) return send(*follower_.link(), control(&wire::Control::__set_leave));
  if (!coordinator_.is_in_charge()) return;
  wire::Roster news;
  news.members.push_back(to_wire(seat_.self()));
  news.members[0].standing = wire::Standing::LEFT;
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

void Membership::shutdown(core::Time deadline) {
  seat_.mailbox->post([this] {
    rounds_.arrive();
    follower_.arrive();
  });
  core::Interruption::wait(
      deadline, [&](core::Time until) { return ended_.wait_until(until) == std::future_status::ready; });
  stop();
  if (end_) throw TimeoutError("shutdown timed out: " + rounds_.describe_delay());
  ended_.get();
}

void Membership::run() {
  ::pthread_setname_np(::pthread_self(), "tc-group");
  while (end_ && !is_stopping_) {
    core::Time next = step();
    if (rounds_.are_over()) return finish();
    for (int taken = 0; taken != kLettersPerStep && end_; ++taken, next = core::Time()) {
      const std::optional<Letter> letter = seat_.mailbox->take(next);
      if (!letter) break;
      try {
        on_letter(*letter);
      } catch (const Error& error) {
        if (letter->from) letter->from->close(error.what());
      }
    }
  }
}

void Membership::stop() {
  if (!thread_.joinable()) return;
  seat_.mailbox->post([this] { is_stopping_ = true; });
  thread_.join();
}

core::Time Membership::step() {
  follower_.step();
  coordinator_.step(follower_.is_most_senior());
  const core::Time next = reception_.step();

  std::vector<const Listing*> wanted = follower_.wanted();
  if (coordinator_.is_in_charge()) std::ranges::copy(coordinator_.missing(), std::back_inserter(wanted));
  std::set<std::uint64_t> linked;
  for (const auto& [link, correspondent] : links_) linked.insert(correspondent.incarnation);
  return std::min({next, pursuit_.step(wanted, linked), rounds_.step()});
}

void Membership::finish() {
  for (const auto& [rank, member] : seat_.roster.all()) {
    if (!member.is_present()) seat_.logger().log(LogLevel::warning, "rank {} left without shutdown", rank);
  }
  std::set<LinkPtr> links;
  for (const auto& [link, follower] : coordinator_.followers()) links.insert(link);
  seat_.mailbox->dismiss(std::move(links), control(&wire::Control::__set_finished));
  std::exchange(end_, {})->set_value();
}

void Membership::on_letter(const Letter& letter) {
  const LinkPtr& link = letter.from;
  if (letter.errand) {
    letter.errand();
  } else if (letter.opened) {
    on_opened(link, *letter.opened);
  } else if (letter.closed) {
    links_.erase(link);
    follower_.on_closed(link);
    coordinator_.on_closed(link);
  } else if (link == follower_.link() || letter.message.__isset.finished) {
    on_leaders_message(letter.message);
  } else if (links_.contains(link)) {
    on_followers_message(link, letter.message);
  }
}

// Whichever end has dialled, the junior follows. One that is not known yet says who it is.
void Membership::on_opened(const LinkPtr& link, const Correspondent& correspondent) {
  links_[link] = correspondent;
  const Listing* member = seat_.roster.with_incarnation(correspondent.incarnation);
  if (link == follower_.link() || member == nullptr || !is_senior(*member, seat_.self())) return;
  if (member->standing == Standing::left || !follower_.offer(link, Listing(*member)))
    link->close("this member follows a more senior one");
}

void Membership::on_leaders_message(const wire::Control& message) {
  if (message.__isset.roster) {
    follower_.on_roster(message.roster);
  } else if (message.__isset.ping) {
    send(*follower_.link(), control(&wire::Control::__set_pong));
  } else if (message.__isset.dial_back) {
    relay(message.dial_back);
  } else if (message.__isset.round) {
    rounds_.on_round(message.round.number);
  } else if (message.__isset.finished) {
    std::exchange(end_, {})->set_value();
  } else if (message.__isset.refusal) {
    const std::string reason = "this agent has been put out of its group: " + message.refusal.reason;
    seat_.logger().log(LogLevel::error, "{}", reason);
    seat_.meeting.engine->close(reason);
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
    rounds_.on_quiet(link, message.quiet);
  } else if (message.__isset.dial_back) {
    relay(message.dial_back);
  } else if (message.__isset.join && seat_.rank == 0) {
    reception_.on_join(link, message.join, links_.at(link));
  } else if (message.__isset.impatient) {
    reception_.on_impatient(link);
  } else if (message.__isset.pong) {
    reception_.on_pong(link);
  }
}

void Membership::on_lost(Listing member, const std::string& reason) {
  seat_.logger().log(LogLevel::info, "rank {} ({}) is lost: {}", member.rank, member.name, reason);
  member.standing = Standing::lost;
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
  if (request.to_rank != seat_.rank) {
    const LinkPtr link = request.from_rank == seat_.rank && follower_.link()
                             ? follower_.link()
                             : coordinator_.link_to(request.to_rank);
    if (link) return send(*link, control(&wire::Control::__set_dial_back, request));
    if (!is_refusal) relay(refuse("no coordinator has a link to it"));
  } else if (!is_refusal) {
    seat_.peers.dial_back(request.from_rank, [this, mailbox = seat_.mailbox, refuse](std::string reason) {
      mailbox->post([this, answer = refuse(std::move(reason))] { relay(answer); });
    });
  } else if (seat_.peers.knows(request.from_rank)) {
    seat_.peers.on_no_dial_back(request.from_rank, request.refusal);
  }
}

}  // namespace tensorcall::agents
