#include "agents/membership/follower.h"

#include <pthread.h>

#include <thread>

#include "core/os/interruption.h"

namespace tensorcall::agents {

using namespace std::chrono_literals;

// Looks for rank 0 as a newcomer would. It has a thread, because a store may be slow to answer.
class Follower::Search {
 public:
  Search(const Seat& seat, std::function<void(Contact)> on_contact)
      : thread_([&seat, on_contact = std::move(on_contact)](const std::stop_token& stop) {
          ::pthread_setname_np(::pthread_self(), "tc-search");
          const UntilStopped interruption(stop);
          while (!stop.stop_requested()) {
            try {
              auto contact = std::make_shared<Contact>(find_rank_zero(seat.meeting, core::kNever));
              return seat.mailbox->post([on_contact, contact] { on_contact(std::move(*contact)); });
            } catch (const std::exception& error) {
              if (stop.stop_requested()) return;
              seat.logger().log(LogLevel::info, "while looking for rank 0: {}", error.what());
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

Follower::Follower(const Seat& seat) : seat_(seat) {}
Follower::~Follower() = default;

bool Follower::is_most_senior() const {
  return !link_ && std::ranges::none_of(seat_.roster.all(), [&](const auto& each) {
    return each.second.is_present() && is_senior(each.second, seat_.self());
  });
}

// Lost ones stay wanted. If a partition has left each side with a coordinator, that is how they find
// together.
std::vector<const Listing*> Follower::wanted() const {
  const Listing* best = link_ ? &leader_ : &seat_.self();
  for (const auto& [rank, listing] : seat_.roster.all()) {
    if (!link_ && listing.is_present() && is_senior(listing, *best)) best = &listing;
  }
  std::vector<const Listing*> seniors;
  if (!link_ && best->rank != seat_.rank) seniors.push_back(best);
  for (const auto& [rank, listing] : seat_.roster.all()) {
    if (listing.standing != Standing::left && is_senior(listing, *best)) seniors.push_back(&listing);
  }
  return seniors;
}

void Follower::step() {
  if (!seat_.options().elastic || seat_.rank == 0 || (link_ && leader_.rank == 0)) return search_.reset();
  try {
    if (!search_)
      search_ = std::make_unique<Search>(seat_, [this](Contact found) { on_rank_zero(std::move(found)); });
  } catch (const std::system_error& error) {
    seat_.logger().log(LogLevel::warning, "cannot start a thread to look for rank 0: {}", error.what());
  }
}

void Follower::follow_founder(LinkPtr link) {
  link_ = std::move(link);
  leader_ = *seat_.roster.at(0);
}

// A second link to the same one replaces the first, which may have failed without a sign at this end.
bool Follower::offer(const LinkPtr& link, const Listing& senior) {
  if (link_ && (is_senior(leader_, senior) ||
                (leader_.rank == senior.rank && leader_.incarnation != senior.incarnation)))
    return false;
  Listing alive = senior;
  alive.standing = Standing::present;
  seat_.list(alive);
  follow(link, alive);
  return true;
}

void Follower::arrive() {
  has_arrived_ = true;
  if (link_) send(*link_, control(&wire::Control::__set_arrived));
}

void Follower::on_roster(const wire::Roster& roster) {
  for (const wire::Member& member : roster.members) {
    const Listing listing = from_wire(member);
    if (listing.rank == seat_.rank) continue;
    seat_.list(listing);
    if (link_ && listing.incarnation == leader_.incarnation && !listing.is_present())
      std::exchange(link_, {})->close("the coordinator has left");
  }
}

// While an earlier link is open, neither end would dial.
void Follower::on_closed(const LinkPtr& link) {
  earlier_links_.erase(link);
  if (link != link_) return;
  link_ = {};
  if (!earlier_links_.empty())
    follow(earlier_links_.extract(earlier_links_.begin()).value(), Listing(leader_));
}

// In a shutdown the old link may be bringing the news that it is over, so the coordinator closes that one.
void Follower::follow(const LinkPtr& link, const Listing& senior) {
  if (link_) earlier_links_.insert(link_);
  if (!has_arrived_ || leader_.incarnation != senior.incarnation) {
    for (const LinkPtr& earlier : std::exchange(earlier_links_, {}))
      earlier->close("a newer link has taken its place");
  }
  link_ = link;
  leader_ = senior;
  wire::Resume resume;
  resume.member = to_wire(seat_.self());
  resume.arrived = has_arrived_;
  resume.number = ++resumes_;
  resume.age_ns = Duration(core::Clock::now() - joined_at_).count();
  for (const auto& [rank, listing] : seat_.roster.all()) {
    if (seat_.options().elastic) resume.known.push_back(to_wire(listing));
  }
  send(*link_, control(&wire::Control::__set_resume, resume));
}

// Its listing comes with its roster.
void Follower::on_rank_zero(Contact contact) {
  search_.reset();
  if (link_ && leader_.rank == 0) return;
  const Listing founder{{.rank = 0, .incarnation = contact.admission.incarnation}};
  if (meets_through_store(seat_.options())) seat_.roster.set_home(contact.host);
  follow(seat_.mailbox->open(*seat_.meeting.engine, std::move(contact.admission)), founder);
}

}  // namespace tensorcall::agents
