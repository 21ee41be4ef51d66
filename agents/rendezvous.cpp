#include "agents/rendezvous.h"

#include <condition_variable>
#include <map>

#include <fmt/format.h>

#include "agents/settings.h"
#include "core/interruption.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

// Neighbouring jobs tend to take MASTER_PORT + 1, + 2 and so on, or round steps. A prime step avoids them.
constexpr int kPortStep = 101;
constexpr int kPortCount = 8;
constexpr int kLowestPort = 1024;

// Knocks on every port again and again, each on its own, so that a stranger that stays silent delays nothing.
class Search : public std::enable_shared_from_this<Search> {
 public:
  explicit Search(const Meeting& meeting)
      : loop_(meeting.loop),
        transport_(meeting.transport),
        authenticator_(meeting.authenticator),
        host_(meeting.options.master_addr) {}

  void knock_after(Duration delay, std::uint16_t port) {
    loop_.post([self = shared_from_this(), delay, port] {
      self->loop_.after(delay, [self, delay, port] {
        if (const std::lock_guard lock(self->mutex_); self->over_) return;
        self->authenticator_->connect(
            *self->transport_, {self->host_, port},
            [self, delay, port](Admission admission) { self->on_answer(port, delay, std::move(admission)); });
      });
    });
  }

  // Nothing if the deadline came first.
  std::optional<Admission> wait(core::Time deadline) {
    core::Interruption::wait(deadline, [&](core::Time until) {
      std::unique_lock lock(mutex_);
      return ended_.wait_until(lock, until, [&] { return over_; });
    });
    const std::lock_guard lock(mutex_);
    over_ = true;
    return std::exchange(result_, {});
  }

  std::string refusal_at(std::uint16_t port) {
    const std::lock_guard lock(mutex_);
    return refusals_.try_emplace(port, "no answer").first->second;
  }

 private:
  void on_answer(std::uint16_t port, Duration delay, Admission admission) {
    const std::lock_guard lock(mutex_);
    if (over_) return;
    over_ = admission.connection || admission.final;
    if (over_) {
      result_ = std::move(admission);
      return ended_.notify_one();
    }
    refusals_[port] = admission.refusal;
    knock_after(std::min<Duration>(delay * 3 / 2 + 2ms, 500ms), port);
  }

  core::EventLoop& loop_;
  const std::shared_ptr<Transport> transport_;
  const std::shared_ptr<Authenticator> authenticator_;
  const std::string host_;

  std::mutex mutex_;
  std::condition_variable ended_;
  bool over_ = false;
  std::optional<Admission> result_;
  std::map<std::uint16_t, std::string> refusals_;
};

}  // namespace

std::vector<std::uint16_t> rendezvous_ports(const Options& options) {
  if (options.rendezvous_port != 0) return {static_cast<std::uint16_t>(options.rendezvous_port)};
  std::vector<std::uint16_t> ports;
  for (int i = 1; i <= kPortCount; ++i) {
    const int port = options.master_port + i * kPortStep;
    ports.push_back(static_cast<std::uint16_t>(port <= 65535 ? port : port - 65536 + kLowestPort));
  }
  return ports;
}

std::unique_ptr<Listener> await_ranks(const Meeting& meeting,
                                      const Authenticator::OnAdmission& on_admission) {
  const std::vector<std::uint16_t> ports = rendezvous_ports(meeting.options);
  std::string reason;
  for (const std::uint16_t port : ports) {
    try {
      return meeting.authenticator->listen(*meeting.transport, {listen_host(meeting.options), port},
                                           on_admission);
    } catch (const Error& error) {
      reason = error.what();
    }
  }
  throw JoinError(
      fmt::format("rank 0 has no port to wait on, of {} ({}). Choose another MASTER_PORT, or set "
                  "TENSORCALL_RENDEZVOUS_PORT",
                  fmt::join(ports, ", "), reason));
}

Admission find_rank_zero(const Meeting& meeting, core::Time deadline) {
  const std::vector<std::uint16_t> ports = rendezvous_ports(meeting.options);
  const auto search = std::make_shared<Search>(meeting);
  // The first port is nearly always the one, so the others start later.
  for (std::size_t i = 0; i < ports.size(); ++i) search->knock_after(i == 0 ? 0ms : 100ms, ports[i]);
  std::optional<Admission> found = search->wait(deadline);
  if (!found) {
    throw TimeoutError(fmt::format("join timed out after {:g} s: rank 0 was not found on {} at port {} ({})",
                                   core::seconds(meeting.options.join_timeout), meeting.options.master_addr,
                                   fmt::join(ports, ", "), search->refusal_at(ports.front())));
  }
  if (!found->connection) {
    throw JoinError(fmt::format("cannot join rank 0 on {}: {}", meeting.options.master_addr, found->refusal));
  }
  return std::move(*found);
}

}  // namespace tensorcall::agents
