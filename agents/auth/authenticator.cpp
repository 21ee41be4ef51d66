#include "agents/auth/authenticator.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <random>

#include <tensorcall/detail/backoff.h>

#include "agents/config/addresses.h"
#include "transport/socket_listener.h"
#include "transport/tcp/tcp_connection.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// A member that needs longer is starved or frozen, and dials again.
constexpr Duration kDialersTimeout = 5s;
// An agent's own dials are few, and one that has been greeted may be in a long queue.
constexpr HandshakeLimiter::Rules kRulesForAcceptors{.silence_timeout = 20s, .timeout = 60s};
constexpr int kMostDials = 20;
// Starved members that dial one listener push each other out. They get through once their pauses have grown
// so long that fewer come in the time of a handshake than it has room for.
constexpr detail::Backoff kDiallingBackoff(10ms, 5s);

// Strangers decide how many refusals there are, so only a few a minute are logged.
class RefusalLog {
 public:
  explicit RefusalLog(std::shared_ptr<rpc::Engine> engine) : engine_(std::move(engine)) {}

  // Ranks of other groups connect and hang up as they look for their own rank 0, which is no cause for a
  // warning.
  void write(const std::string& host, const HandshakeResult& result) {
    const bool matters = result.final || result.was_relayed;
    const int count = count_in(minutes_.at(matters ? 1 : 0));
    if (count > kMostLines) return;
    engine_->logger().log(matters ? LogLevel::warning : LogLevel::debug, "refused a connection{}{}: {}{}",
                          host.empty() ? "" : " from ", host, result.refusal,
                          count == kMostLines ? " (further refusals in this minute are not logged)" : "");
  }

 private:
  static constexpr int kMostLines = 8;

  struct Minute {
    core::Time end;
    int count = 0;
  };

  int count_in(Minute& minute) {
    const std::lock_guard lock(mutex_);
    if (const core::Time now = core::Clock::now(); now >= minute.end) minute = {now + 1min};
    return ++minute.count;
  }

  const std::shared_ptr<rpc::Engine> engine_;
  std::mutex mutex_;
  std::array<Minute, 2> minutes_;
};

}  // namespace

// This goes by the socket, and never by what the peer says. The kernel delivers packets for its own addresses
// to itself, so nobody on the network can hold a connection from one.
bool leaves_this_machine(const Connection& connection) {
  const std::string host = connection.remote_host();
  return !host.empty() && !is_loopback(host) && host != connection.local_host();
}

// One `connect`, through all its tries.
struct Authenticator::Dial {
  Transport& transport;
  const Purpose purpose;
  const Approach approach;
  const OnHandshake on_handshake;
  int tries = 0;
  detail::Backoff backoff = kDiallingBackoff;
};

Authenticator::Authenticator(std::shared_ptr<rpc::Engine> engine, core::EventLoop& loop,
                             Credentials credentials, Encryption tls)
    : engine_(std::move(engine)),
      loop_(loop),
      credentials_(std::move(credentials)),
      tls_(std::move(tls)),
      dialled_(std::make_shared<HandshakeLimiter>(loop, engine_->poller(), kRulesForAcceptors)) {}

void Authenticator::refuse_relays(std::vector<std::string> hosts) { own_hosts_ = std::move(hosts); }

std::unique_ptr<Listener> Authenticator::listen(Transport& transport, const Endpoint& where,
                                                OnHandshake on_handshake) {
  const auto port = std::make_shared<std::atomic<std::uint16_t>>(where.port);
  Approach approach;
  if (own_hosts_) {
    approach.listens_at = [hosts = *own_hosts_, port](const Endpoint& dialled) {
      return dialled.port == *port && (hosts.empty() || std::ranges::count(hosts, dialled.host) != 0);
    };
  }
  const auto limiter = std::make_shared<HandshakeLimiter>(
      loop_, engine_->poller(),
      HandshakeLimiter::Rules{kDialersTimeout, kDialersTimeout, transport::most_unproved_connections()});
  auto listener = transport.listen(
      where, [self = shared_from_this(), approach, limiter, on_handshake = std::move(on_handshake),
              log = std::make_shared<RefusalLog>(engine_)](std::unique_ptr<Connection> connection) {
        // The limiter must outlive the listener while it has handshakes.
        const auto if_admitted = [on_handshake, limiter, log,
                                  host = connection->remote_host()](HandshakeResult result) {
          result.connection ? on_handshake(std::move(result)) : log->write(host, result);
        };
        self->begin(std::move(connection), *limiter, Role::acceptor, Purpose::calls, approach, if_admitted);
      });
  if (listener) *port = listener->endpoint().port;
  return listener;
}

void Authenticator::connect(Transport& transport, const Endpoint& where, Purpose purpose,
                            OnHandshake on_handshake, std::uint64_t incarnation, std::uint64_t lane_of) {
  dial(std::make_shared<Dial>(Dial{transport,
                                   purpose,
                                   {.dialled = where, .incarnation = incarnation, .lane_of = lane_of},
                                   std::move(on_handshake)}));
}

void Authenticator::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  const auto dropped = std::exchange(handshakes_, {});
  lock.unlock();
}

void Authenticator::dial(const std::shared_ptr<Dial>& order) {
  if (const std::lock_guard lock(mutex_); closed_) return;
  const auto on_outcome = [weak = weak_from_this(), order](HandshakeResult result) {
    if (!result.was_dropped || ++order->tries == kMostDials) return order->on_handshake(std::move(result));
    if (const auto self = weak.lock()) self->dial_again(order);
  };
  const auto on_connect = [weak = weak_from_this(), order, on_outcome](std::unique_ptr<Connection> connection,
                                                                       Refusal refusal) {
    const auto self = weak.lock();
    if (!self) return;
    if (!connection) return on_outcome({.refusal = std::move(refusal.text), .kind = refusal.kind});
    self->begin(std::move(connection), *self->dialled_, Role::dialer, order->purpose, order->approach,
                on_outcome);
  };
  order->transport.connect(order->approach.dialled, on_connect);
}

void Authenticator::dial_again(const std::shared_ptr<Dial>& order) {
  std::mt19937_64 random(credentials_.incarnation + order->tries);
  const Duration pause = order->backoff.next_jittered(random());
  const auto again = [weak = weak_from_this(), order] {
    try {
      if (const auto self = weak.lock()) self->dial(order);
    } catch (const std::exception& error) {
      order->on_handshake({.refusal = error.what()});
    }
  };
  if (const std::lock_guard lock(mutex_); !closed_)
    loop_.post([&loop = loop_, pause, again] { loop.after(pause, again); });
}

void Authenticator::begin(std::unique_ptr<Connection> connection, HandshakeLimiter& limiter, Role role,
                          Purpose purpose, Approach approach, OnHandshake on_handshake) {
  const bool is_remote = leaves_this_machine(*connection);
  if (is_remote && credentials_.token.size() < kShortestSecret)
    return on_handshake({.refusal = kShortToken, .final = true});
  if (tls_.key && dynamic_cast<transport::TcpConnection*>(connection.get()) != nullptr) {
    approach.tls = is_remote || !tls_.is_automatic;
    approach.tls_is_automatic = tls_.is_automatic;
  }
  approach.local_host = connection->local_host();
  const auto handshake = std::make_shared<HandshakeDriver>(
      engine_->poller(), Handshake(role, credentials_, purpose, std::move(approach)), tls_.key,
      [weak = weak_from_this(), on_handshake = std::move(on_handshake)](const auto& ended,
                                                                        HandshakeResult result) {
        const auto self = weak.lock();
        if (!self) return;
        self->forget(ended);
        on_handshake(std::move(result));
      });
  std::string host = connection->remote_host();
  std::unique_lock lock(mutex_);
  if (closed_) return;
  handshakes_.insert(handshake);
  const std::shared_ptr<HandshakeLimiter::PendingHandshake> crowded_out =
      limiter.enter(handshake, std::move(host));
  lock.unlock();
  if (crowded_out) crowded_out->reject("too many connections have yet to finish the handshake");
  handshake->start(std::move(connection));
}

void Authenticator::forget(const std::shared_ptr<HandshakeDriver>& handshake) {
  const std::lock_guard lock(mutex_);
  handshakes_.erase(handshake);
}

}  // namespace tensorcall::agents
