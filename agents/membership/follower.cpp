#include "agents/membership/follower.h"

#include <pthread.h>

#include <thread>

#include "core/os/interruption.h"

namespace tensorcall::agents {

using namespace std::chrono_literals;

// Looks for rank 0 as a newcomer would. It has a thread, because a store may be slow to answer.
class Follower::Search {
 public:
  Search(const MembershipContext& context, std::function<void(Contact)> on_contact)
      : thread_([&context, on_contact = std::move(on_contact)](const std::stop_token& stop) {
          ::pthread_setname_np(::pthread_self(), "tc-search");
          const UntilStopped interruption(stop);
          while (!stop.stop_requested()) {
            try {
              auto contact = std::make_shared<Contact>(find_rank_zero(context.rendezvous, core::kNever));
              return context.events->post([on_contact, contact] { on_contact(std::move(*contact)); });
            } catch (const std::exception& error) {
              if (stop.stop_requested()) return;
              context.logger().log(LogLevel::info, "while looking for rank 0: {}", error.what());
            }
            core::Interruption::wait(core::after(500ms), [](core::Time until) {
              std::this_thread::sleep_until(until);
              return false;
            });
          }
        }) {}

 private:
  struct UntilStopped final : core::Interruption {
    explicit UntilStopped(std::stop_token token) noexcept : stop(std::move(token)) {}
    bool ask() noexcept override { return stop.stop_requested(); }

    const std::stop_token stop;
  };

  std::jthread thread_;
};

Follower::Follower(const MembershipContext& context) : context_(context) {}
Follower::~Follower() = default;

bool Follower::is_most_senior() const { return !link_ && most_senior_present().rank == context_.rank; }

// Lost ones stay wanted. If a partition has left each side with a coordinator, that is how they find
// together.
std::vector<const MemberInfo*> Follower::wanted() const {
  const MemberInfo& best = link_ ? followed_ : most_senior_present();
  std::vector<const MemberInfo*> seniors;
  if (!link_ && best.rank != context_.rank) seniors.push_back(&best);
  for (const auto& [rank, info] : context_.roster.all()) {
    if (is_senior_to_all_from(best, rank)) break;
    if (info.state != MemberState::left && is_senior(info, best)) seniors.push_back(&info);
  }
  return seniors;
}

const MemberInfo& Follower::most_senior_present() const {
  const MemberInfo* best = &context_.self();
  for (const auto& [rank, info] : context_.roster.all()) {
    if (is_senior_to_all_from(*best, rank)) break;
    if (info.is_present() && is_senior(info, *best)) best = &info;
  }
  return *best;
}

void Follower::step() {
  if (!context_.options().elastic || context_.rank == 0 || (link_ && followed_.rank == 0))
    return search_.reset();
  try {
    if (!search_)
      search_ = std::make_unique<Search>(context_, [this](Contact found) { on_rank_zero(std::move(found)); });
  } catch (const std::system_error& error) {
    context_.logger().log(LogLevel::warning, "cannot start a thread to look for rank 0: {}", error.what());
  }
}

void Follower::follow_founder(LinkPtr link) {
  link_ = std::move(link);
  followed_ = *context_.roster.at(0);
}

// A second link to the same one replaces the first, which may have failed without a sign at this end.
bool Follower::offer(const LinkPtr& link, const MemberInfo& senior) {
  if (link_ && (is_senior(followed_, senior) ||
                (followed_.rank == senior.rank && followed_.incarnation != senior.incarnation)))
    return false;
  MemberInfo alive = senior;
  alive.state = MemberState::present;
  context_.list(alive);
  follow(link, alive);
  return true;
}

void Follower::arrive() {
  has_arrived_ = true;
  if (link_) send(*link_, control(&wire::Control::__set_arrived));
}

void Follower::on_roster(const LinkPtr& from, const wire::Roster& roster) {
  // Rank 0 has tired of waiting for the relay, which has delivered after all.
  if (roster.is_relayed || !feed_.is_news(roster)) return;
  for (const wire::Member& member : roster.members) {
    const MemberInfo info = from_wire(member);
    if (info.rank == context_.rank) continue;
    context_.list(info);
    if (link_ && info.incarnation == followed_.incarnation && !info.is_present())
      std::exchange(link_, {})->close("the coordinator has left");
  }
  if (!link_) return feed_.reset();
  feed_.pass_on(roster);
  if (from == link_ && roster.is_whole) report_unlisted(roster);
}

// While an earlier link is open, neither end would dial.
void Follower::on_closed(const LinkPtr& link, const std::string& reason) {
  earlier_links_.erase(link);
  if (link != link_) return feed_.on_closed(link, reason);
  link_ = {};
  feed_.reset();
  if (!earlier_links_.empty())
    follow(earlier_links_.extract(earlier_links_.begin()).value(), MemberInfo(followed_));
}

// In a shutdown the old link may be bringing the news that it is over, so the coordinator closes that one.
void Follower::follow(const LinkPtr& link, const MemberInfo& senior) {
  if (link_) earlier_links_.insert(link_);
  if (!has_arrived_ || followed_.incarnation != senior.incarnation) {
    for (const LinkPtr& earlier : std::exchange(earlier_links_, {}))
      earlier->close("a newer link has taken its place");
  }
  link_ = link;
  followed_ = senior;
  resume({});
}

void Follower::resume(std::vector<wire::Member> known) {
  feed_.reset();
  const Roster& roster = context_.roster;
  wire::Resume message;
  message.member = to_wire(context_.self());
  message.arrived = has_arrived_;
  message.known = std::move(known);
  message.number = ++resumes_;
  message.age_ns = Duration(core::Clock::now() - joined_at_).count();
  message.digest = static_cast<std::int64_t>(roster.digest());
  message.absent.assign(roster.absent().begin(), roster.absent().end());
  send(*link_, control(&wire::Control::__set_resume, message));
}

// A coordinator that is new to its post, or to the group, may have missed some members.
void Follower::report_unlisted(const wire::Roster& whole) {
  std::set<int> listed;
  for (const wire::Member& member : whole.members) listed.insert(listed.end(), member.rank);
  std::vector<wire::Member> unlisted;
  for (const auto& [rank, info] : context_.roster.all()) {
    if (!listed.contains(rank)) unlisted.push_back(to_wire(info));
  }
  if (!unlisted.empty()) resume(std::move(unlisted));
}

// Its entry comes with its roster.
void Follower::on_rank_zero(Contact contact) {
  search_.reset();
  if (link_ && followed_.rank == 0) return;
  const MemberInfo founder{{.rank = 0, .incarnation = contact.result.incarnation}};
  if (meets_through_store(context_.options())) context_.roster.set_home(contact.host);
  follow(context_.events->open(*context_.rendezvous.engine, std::move(contact.result)), founder);
}

}  // namespace tensorcall::agents
