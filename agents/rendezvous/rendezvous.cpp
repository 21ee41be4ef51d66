#include "agents/rendezvous/rendezvous.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <thread>
#include <tuple>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/detail/backoff.h>

#include "agents/config/addresses.h"
#include "agents/config/launchers.h"
#include "agents/config/validate_options.h"
#include "agents/rendezvous/root_address.h"
#include "core/os/interruption.h"
#include "core/os/system.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// How long a better address has to answer before the next is tried as well.
constexpr Duration kHeadStart = 100ms;
constexpr Duration kLongestPause = 500ms;
// While a dial is unanswered. It may well be rank 0 that is busy, and needs the processor more.
constexpr Duration kLongestPauseWhilePending = 2s;

// Dials one candidate address after another, so that all ranks settle on the best one that works. A dial that
// gets no answer stays pending, and later rounds skip its address, so that another program that listens there
// in silence causes little delay.
class Search : public std::enable_shared_from_this<Search> {
 public:
  Search(const RendezvousContext& rendezvous, core::Time deadline)
      : rendezvous_(rendezvous),
        deadline_(deadline),
        only_forwarded_port_(waits_on_master_port(rendezvous.options) ? rendezvous.options.master_port : -1) {
  }

  void dial_all(const Location& location) {
    if (!location.hosts.empty() && (!authenticator_ || location.nonce != nonce_)) start_over(location.nonce);
    for (const std::uint16_t port : location.ports) {
      for (const std::string& host : location.hosts) {
        if (over()) return;
        dial({location.nonce, host, port});
      }
    }
  }

  void pause(Duration duration) {
    wait(duration, [] { return false; });
  }

  Duration longest_pause() {
    const std::lock_guard lock(mutex_);
    const bool is_pending = std::ranges::any_of(dials_, [](const auto& each) { return each.second.pending; });
    return is_pending ? kLongestPauseWhilePending : kLongestPause;
  }

  bool over() {
    if (core::Clock::now() >= deadline_ || core::Interruption::requested()) return true;
    const std::lock_guard lock(mutex_);
    return contact_.has_value();
  }

  // Nothing if rank 0 has not answered.
  std::optional<Contact> take_contact() {
    const std::lock_guard lock(mutex_);
    return std::exchange(contact_, {});
  }

  std::string refusal_at_best_of(const Location& location) {
    if (location.hosts.empty()) return {};
    const std::lock_guard lock(mutex_);
    return dials_[{location.nonce, location.hosts.front(), location.ports.front()}].refusal;
  }

 private:
  struct Candidate {
    std::string nonce;
    std::string host;
    std::uint16_t port = 0;

    bool operator<(const Candidate& other) const {
      return std::tie(nonce, host, port) < std::tie(other.nonce, other.host, other.port);
    }
  };

  struct DialState {
    bool pending = false;
    std::string refusal = "no answer";
  };

  // Forgets the last rank 0, so that a store which keeps changing uses nothing up.
  void start_over(const std::string& nonce) {
    nonce_ = nonce;
    authenticator_ = rendezvous_.make_authenticator(nonce);
    const std::lock_guard lock(mutex_);
    dials_.clear();
  }

  void dial(const Candidate& candidate) {
    if (const std::lock_guard lock(mutex_); std::exchange(dials_[candidate].pending, true)) return;
    authenticator_->connect(*rendezvous_.transport, {candidate.host, candidate.port}, Purpose::control,
                            [weak = weak_from_this(), candidate](HandshakeResult result) {
                              if (const auto self = weak.lock())
                                self->on_answer(candidate, std::move(result));
                            });
    wait(kHeadStart, [&] { return !dials_[candidate].pending; });
  }

  void on_answer(const Candidate& candidate, HandshakeResult result) {
    const std::lock_guard lock(mutex_);
    dials_[candidate] = {.refusal = result.refusal};
    // MASTER_PORT is the last resort. Whatever passes only that port on is of no use for calls.
    const bool is_forwarded = candidate.port == only_forwarded_port_ && is_address(result.peer_host);
    std::string host = is_forwarded ? result.peer_host : candidate.host;
    if (!contact_ && (result.connection || result.final)) contact_ = {std::move(result), std::move(host)};
    answered_.notify_one();
  }

  template <class Condition>
  void wait(Duration longest, Condition condition) {
    core::Interruption::wait(std::min(deadline_, core::after(longest)), [&](core::Time until) {
      std::unique_lock lock(mutex_);
      return answered_.wait_until(lock, until, [&] { return contact_ || condition(); });
    });
  }

  // For the thread that is in `join`.
  const RendezvousContext& rendezvous_;
  const core::Time deadline_;
  std::string nonce_;
  std::shared_ptr<Authenticator> authenticator_;

  const int only_forwarded_port_;

  std::mutex mutex_;
  std::condition_variable answered_;
  std::map<Candidate, DialState> dials_;
  std::optional<Contact> contact_;
};

// It would get the next port, or replace the first one's address in the store, and the others would be split.
void refuse_a_second_rank_zero(const RendezvousContext& rendezvous, const Location& where) {
  const Options& options = rendezvous.options;
  const auto search = std::make_shared<Search>(rendezvous, core::after(1s));
  search->dial_all(where);
  if (const std::optional<Contact> contact = search->take_contact(); contact && contact->result.connection) {
    throw JoinError(
        fmt::format("two processes claim rank 0: another is waiting on {}. If that is another job, give each "
                    "its own {}. If it is another library in this job, give each its own group{}",
                    contact->host,
                    options.rendezvous_file.empty() ? "MASTER_PORT or TENSORCALL_JOB_ID" : "rendezvous file",
                    advice_on_launcher(options)));
  }
}

class TwoListeners final : public Listener {
 public:
  TwoListeners(std::unique_ptr<Listener> first, std::unique_ptr<Listener> second) noexcept
      : first_(std::move(first)), second_(std::move(second)) {}

  Endpoint endpoint() const override { return first_->endpoint(); }

 private:
  const std::unique_ptr<Listener> first_;
  const std::unique_ptr<Listener> second_;
};

// Null if it is taken, as it often is.
std::unique_ptr<Listener> listen_on_master_port(const RendezvousContext& rendezvous,
                                                Authenticator& authenticator,
                                                const Authenticator::OnHandshake& on_handshake) try {
  const Endpoint where{rendezvous_host(rendezvous.options),
                       static_cast<std::uint16_t>(rendezvous.options.master_port)};
  return authenticator.listen(*rendezvous.transport, where, on_handshake);
} catch (const Error&) {
  return nullptr;
}

// One that published at the same moment may have replaced this one's address. A group of fixed size would
// time out, but two elastic ones would both go on.
void refuse_a_simultaneous_rank_zero(const RendezvousContext& rendezvous, const std::string& nonce) {
  constexpr Duration kTimeToPublish = 200ms;
  std::this_thread::sleep_for(kTimeToPublish);
  const Location latest = find_root_address(rendezvous.options)->poll();
  if (latest.nonce != nonce) refuse_a_second_rank_zero(rendezvous, latest);
}

std::string describe_no_port(const Options& options, std::string_view reason) {
  if (meets_through_store(options) && options.rendezvous_port == 0 && options.port_range.first != 0) {
    return describe_full_range(options, reason);
  }
  return fmt::format(
      "rank 0 has no port to wait on, of {} ({}). Choose another MASTER_PORT, or set "
      "TENSORCALL_RENDEZVOUS_PORT",
      fmt::join(rendezvous_ports(options), ", "), reason);
}

}  // namespace

std::unique_ptr<Listener> await_ranks(const RendezvousContext& rendezvous,
                                      const Authenticator::OnHandshake& on_handshake) {
  const Options& options = rendezvous.options;
  const std::string host = rendezvous_host(options);
  Location rivals = meets_through_store(options)
                        ? find_root_address(options)->poll()
                        : Location{{host.empty() ? kLoopback : host}, rendezvous_ports(options)};
  refuse_a_second_rank_zero(rendezvous, rivals);
  const std::string nonce = meets_through_store(options) ? core::random_hex(8) : std::string();
  const std::shared_ptr<Authenticator> authenticator = rendezvous.make_authenticator(nonce);
  std::vector<std::string> published;
  if (meets_through_store(options)) published = host.empty() ? outward_addresses() : std::vector{host};
  // Whoever can write to the store, or holds an earlier port of the sequence, can have a rank dial them, and
  // must not get its connection by passing the handshake on. A single port may well be forwarded on purpose.
  if (meets_through_store(options) || options.rendezvous_port == 0) authenticator->refuse_relays(published);
  std::unique_ptr<Listener> listener;
  try {
    listener = listen_on_first_free(*authenticator, *rendezvous.transport, host, rendezvous_ports(options),
                                    on_handshake);
  } catch (const Error& error) {
    throw JoinError(describe_no_port(options, error.what()));
  }
  const std::uint16_t port = listener->endpoint().port;
  if (meets_through_store(options)) {
    publish(options, {published, {port}, nonce});
    if (options.elastic) refuse_a_simultaneous_rank_zero(rendezvous, nonce);
  } else if (port != rivals.ports.front()) {
    // One that started at the same moment may have taken an earlier port since.
    rivals.ports.erase(std::ranges::find(rivals.ports, port), rivals.ports.end());
    refuse_a_second_rank_zero(rendezvous, rivals);
  }
  if (!waits_on_master_port(options)) return listener;
  return std::make_unique<TwoListeners>(std::move(listener),
                                        listen_on_master_port(rendezvous, *authenticator, on_handshake));
}

Contact find_rank_zero(const RendezvousContext& rendezvous, core::Time deadline) {
  const std::unique_ptr<RootAddress> root_address = find_root_address(rendezvous.options);
  const auto search = std::make_shared<Search>(rendezvous, deadline);
  Location location;
  detail::Backoff backoff(2ms, kLongestPauseWhilePending, detail::Backoff::Growth::by_half);
  for (; !search->over(); backoff.grow_within(search->longest_pause())) {
    location = root_address->poll();
    search->dial_all(location);
    search->pause(backoff.pause());
  }
  std::optional<Contact> contact = search->take_contact();
  if (!contact) {
    throw TimeoutError(fmt::format(
        "join timed out after {:g} s: rank 0{} was not found {}",
        core::seconds(rendezvous.options.join_timeout),
        rendezvous.options.group.empty() ? "" : " of the group '" + rendezvous.options.group + "'",
        root_address->describe_failure(search->refusal_at_best_of(location))));
  }
  if (!contact->result.connection) {
    throw JoinError(fmt::format("cannot join rank 0 on {}: {}", contact->host, contact->result.refusal));
  }
  return std::move(*contact);
}

}  // namespace tensorcall::agents
