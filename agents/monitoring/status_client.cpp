// An observer has an engine, and links for membership's kind of message, but no rank. It finds rank 0 at a
// port that is kept for observers, learns the roster there, and then dials each member as a peer would.

#include <condition_variable>

#include <fmt/format.h>

#include <tensorcall/detail/inspection.h>

#include "agents/config/addresses.h"
#include "agents/config/token.h"
#include "agents/config/validate_options.h"
#include "agents/membership/event_queue.h"
#include "agents/monitoring/status_server.h"
#include "agents/rendezvous/root_address.h"
#include "serde/bytes/utf8.h"
#include "serde/codec.h"
#include "serde/control/control.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/tensorpipe/tensorpipe_transport.h"

namespace tensorcall::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRankZeroTimeout = 3s;

Value unpickled(const std::string& bytes) {
  Frame frame;
  frame.head.append(std::as_bytes(std::span(bytes)));
  Values values;
  serde::decode(serde::read_preamble(frame), frame, {}, values);
  if (values.size() != 1) throw SerializationError("a member's report is malformed");
  return values[0];
}

Options for_observing(Options options) {
  options.elastic = true;
  options.rank = -1;
  const LauncherHints hints = std::exchange(options.launcher_hints, {});
  options.launcher_hints.job_id = hints.job_id;
  options.launcher_hints.step_id = hints.step_id;
  options.trace.clear();
  options.heartbeat_timeout = kNoTimeout;
  return agents::checked(std::move(options));
}

}  // namespace

class [[gnu::visibility("hidden")]] Observer::Impl {
 public:
  explicit Impl(Options options)
      : options_(for_observing(std::move(options))), secret_(agents::secret_of(options_)) {
    engine_->start(loop_, [] {});
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    for (const auto& each : authenticators_) each->close();
    engine_->close("the observer has left");
    engine_->stop();
    loop_.stop();
  }

  void attach() {
    const auto authenticator = make_authenticator(agents::observers_group_id(options_));
    std::string refusal = "no group answers. One with a port range needs TENSORCALL_OBSERVER_PORT";
    for (const std::string& host : find_hosts()) {
      std::vector<ProbePtr> candidates;
      for (const std::uint16_t port : agents::observer_ports(options_)) {
        candidates.push_back(std::make_shared<MemberProbe>(MemberProbe{.is_dialling = true}));
        authenticator->connect(*tcp_, {host, port}, agents::Purpose::observing,
                               [this, candidate = candidates.back()](agents::HandshakeResult result) {
                                 open(candidate, std::move(result));
                               });
      }
      for (const ProbePtr& candidate : candidates) {
        const MemberProbe seen =
            await({candidate}, candidate == candidates.front() ? kRankZeroTimeout : 300ms).front();
        if (seen.link) seen.link->close("the observer has what it came for");
        if (seen.report && is_wanted(*seen.report)) return follow(*seen.report, host);
        if (seen.report) refusal = "the group there has another job id or rendezvous file";
        if (seen.has_wrong_terms) refusal = seen.failure;
      }
    }
    throw JoinError(
        fmt::format("cannot attach to a group at {} with MASTER_PORT {}, on the ports {}: {}",
                    agents::meets_through_store(options_) ? options_.rendezvous_file : options_.master_addr,
                    options_.master_port, fmt::join(agents::observer_ports(options_), ", "), refusal));
  }

  Value look(Duration timeout) {
    std::vector<ProbePtr> probes;
    std::map<std::uint64_t, ProbePtr> before = std::exchange(probes_, {});
    for (const agents::MemberInfo& member : members_) {
      const ProbePtr known = before[member.incarnation];
      probes.push_back(probes_[member.incarnation] = known ? known : std::make_shared<MemberProbe>());
      ask(probes.back(), member);
    }
    const std::vector<MemberProbe> seen = await(probes, timeout);
    std::vector<Value> rows;
    for (std::size_t i = 0; i != seen.size(); ++i) rows.push_back(row_of(members_[i], seen[i]));
    if (const auto first =
            std::ranges::find_if(seen, [](const MemberProbe& each) { return each.report.has_value(); });
        first != seen.end())
      take_roster(*first->report);
    return Value::list(std::move(rows));
  }

 private:
  // One member, or one port that may be rank 0's.
  struct MemberProbe {
    bool is_dialling = false;
    std::shared_ptr<rpc::Link> link;
    std::string transport;
    std::optional<core::Time> asked;
    std::optional<wire::Report> report;
    std::string failure;
    bool has_wrong_terms = false;

    bool is_settled() const noexcept { return report || !(is_dialling || asked); }
  };

  using ProbePtr = std::shared_ptr<MemberProbe>;

  std::shared_ptr<agents::Authenticator> make_authenticator(std::string group_id) {
    agents::Credentials credentials{secret_.token, std::move(group_id), -1, {options_.credit_bytes}};
    return authenticators_.emplace_back(
        std::make_shared<agents::Authenticator>(engine_, loop_, std::move(credentials), secret_.tls));
  }

  std::vector<std::string> find_hosts() const {
    const auto root_address = agents::find_root_address(options_);
    for (const core::Time end = core::after(kRankZeroTimeout); core::Clock::now() < end;
         std::this_thread::sleep_for(5ms)) {
      if (std::vector<std::string> hosts = root_address->poll().hosts; !hosts.empty()) return hosts;
    }
    throw JoinError("rank 0 was not found " + root_address->describe_failure({}));
  }

  // Jobs of one user may share a MASTER_PORT. Machines may know a file by different paths.
  bool is_wanted(const wire::Report& report) const {
    const auto name_of = [](const std::string& path) { return std::filesystem::path(path).filename(); };
    // A job under Slurm may have taken all of the launcher's id, the first part or none.
    const LauncherHints& hints = options_.launcher_hints;
    const bool may_be_step =
        hints.step_id.empty() || (hints.job_id + hints.step_id).starts_with(report.job_id);
    return (options_.job_id.empty() ? may_be_step : options_.job_id == report.job_id) &&
           (options_.rendezvous_file.empty() ||
            name_of(options_.rendezvous_file) == name_of(report.rendezvous_file));
  }

  void follow(const wire::Report& report, const std::string& home) {
    home_ = home;
    take_roster(report);
    std::vector<std::shared_ptr<Transport>> transports = {tcp_,
                                                          std::make_shared<transport::ShmTransport>(loop_)};
    if (auto pipes = transport::make_tensorpipe_transport(tcp_, [](LogLevel, const std::string&) {}))
      transports.push_back(pipes);
    dialler_.emplace(engine_,
                     make_authenticator(agents::group_id(
                         "calls", {.master_port = options_.master_port, .job_id = report.job_id})),
                     std::move(transports), agents::Purpose::observing);
  }

  void take_roster(const wire::Report& report) {
    members_.clear();
    for (const wire::Member& member : report.members)
      members_.push_back(agents::from_wire(member).with_hosts(home_));
  }

  // A member that is frozen gets one question, and not one for each look.
  void ask(const ProbePtr& probe, const agents::MemberInfo& member) {
    std::unique_lock lock(mutex_);
    probe->report.reset();
    if (!probe->is_settled()) return;
    const std::shared_ptr<rpc::Link> link = probe->link;
    probe->is_dialling = !link && member.can_be_dialled();
    if (link) probe->asked = core::Clock::now();
    const bool dials = probe->is_dialling;
    lock.unlock();
    if (link) link->send_control("?");
    if (!dials) return;
    dialler_->dial(member, [this, probe, member](agents::Dialled dialled) {
      std::erase_if(dialled.refusals,
                    [&](const auto& each) { return !member.endpoints.contains(each.first); });
      if (!dialled.result.connection) dialled.result.refusal = agents::describe(dialled.refusals);
      open(probe, std::move(dialled.result), dialled.transport);
    });
  }

  void open(const ProbePtr& probe, agents::HandshakeResult result, const std::string& transport = {}) {
    const auto on_open = [=, this](rpc::Link& link) {
      change([&] {
        *probe = {.link = link.shared_from_this(), .transport = transport, .asked = core::Clock::now()};
      });
    };
    const auto on_message = [=, this](rpc::Link& /*link*/, const std::string& bytes) {
      auto report = serde::from_thrift<wire::Report>(std::as_bytes(std::span(bytes)));
      change([&] {
        probe->report = std::move(report);
        probe->asked.reset();
      });
    };
    const auto on_close = [=, this](rpc::Link& /*link*/, const std::string& reason) {
      change([&] { *probe = {.failure = reason}; });
    };
    if (!result.connection)
      return change([&] { *probe = {.failure = result.refusal, .has_wrong_terms = result.final}; });
    const auto link = engine_->add_link("a member", result.rank, {on_open, on_message, on_close});
    link->attach(std::move(result.connection), result.peer_limits);
    link->send_control("?");
  }

  template <class Change>
  void change(Change make) {
    const std::lock_guard lock(mutex_);
    make();
    changed_.notify_all();
  }

  std::vector<MemberProbe> await(const std::vector<ProbePtr>& probes, Duration timeout) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, timeout, [&] { return std::ranges::all_of(probes, &MemberProbe::is_settled); });
    std::vector<MemberProbe> copies;
    copies.reserve(probes.size());
    for (const ProbePtr& probe : probes) copies.push_back(*probe);
    return copies;
  }

  static Value row_of(const agents::MemberInfo& member, const MemberProbe& probe) {
    std::vector<Value::Entry> row = {{"rank", member.rank}, {"name", serde::readable(member.name)}};
    if (probe.report) {
      const Value figures = unpickled(probe.report->figures);
      row.insert(row.end(), {{"state", "answers"}, {"reached_by", probe.transport}});
      row.insert(row.end(), figures.entries().begin(), figures.entries().end());
    } else if (!member.can_be_dialled()) {
      row.insert(row.end(),
                 {{"state", "dials_only"}, {"reason", "it only dials out, so it cannot be asked"}});
    } else if (probe.is_settled()) {
      row.insert(row.end(),
                 {{"state", "unreachable"},
                  {"reason", probe.failure.empty() ? "it listens only on a transport of the program's own"
                                                   : probe.failure}});
    } else {
      row.insert(row.end(),
                 {{"state", "silent"}, {"reason", "it does not answer, so it is frozen or cut off"}});
    }
    return Value::dict(std::move(row));
  }

  const Options options_;
  const agents::Secret secret_;
  core::EventLoop loop_;
  const std::shared_ptr<rpc::Engine> engine_ =
      std::make_shared<rpc::Engine>(options_, [](Frame&, core::Staging) {});
  const std::shared_ptr<Transport> tcp_ = std::make_shared<transport::TcpTransport>(loop_);
  std::vector<std::shared_ptr<agents::Authenticator>> authenticators_;
  std::optional<agents::Dialler> dialler_;
  std::string home_;
  std::vector<agents::MemberInfo> members_;
  // By incarnation.
  std::map<std::uint64_t, ProbePtr> probes_;

  // Guards every MemberProbe. It is taken under a link's lock, so no link is called under it.
  std::mutex mutex_;
  std::condition_variable changed_;
};

Observer::Observer(Options options) : impl_(std::make_unique<Impl>(std::move(options))) { impl_->attach(); }
Observer::~Observer() = default;
Value Observer::look(Duration timeout) { return impl_->look(timeout); }

}  // namespace tensorcall::detail
