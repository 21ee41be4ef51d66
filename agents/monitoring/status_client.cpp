// An observer has an engine, and links for membership's kind of message, but no rank. It finds rank 0 at a
// port that is kept for observers, learns the roster there, and then dials each member as a peer would.

#include <tensorcall/detail/inspection.h>

#include "agents/config/token.h"
#include "agents/config/validate_options.h"
#include "agents/membership/event_queue.h"
#include "agents/monitoring/status_probes.h"
#include "agents/monitoring/status_server.h"
#include "serde/bytes/utf8.h"
#include "serde/codec.h"
#include "transport/tcp/tcp_transport.h"
#include "transport/tensorpipe/tensorpipe_transport.h"
#include "transport/ucx/ucx_transport.h"

namespace tensorcall::detail {
namespace {

Value unpickled(const std::string& bytes) {
  Frame frame;
  frame.head.append(std::as_bytes(std::span(bytes)));
  Values values;
  serde::decode(serde::read_preamble(frame), frame, {}, values);
  if (values.size() != 1) throw SerializationError("a member's report is malformed");
  return values[0];
}

Options for_observing(Options options) {
  options.heartbeat_timeout = kNoTimeout;
  return agents::checked_for_outsider(std::move(options));
}

}  // namespace

class [[gnu::visibility("hidden")]] Observer::Impl {
 public:
  Impl(Options options, bool with_stacks)
      : options_(for_observing(std::move(options))),
        secret_(agents::secret_of(options_)),
        status_(engine_, with_stacks ? agents::kAskForStacks : agents::kAskForFigures) {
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
    const auto found =
        status_.find_groups(options_, *make_authenticator(agents::observers_group_id(options_)), *tcp_);
    if (found.groups.empty())
      throw JoinError("cannot attach to " + agents::describe_search(options_, found.refusal));
    follow(found.groups.front(), found.home);
  }

  Value look(Duration timeout) {
    std::vector<ProbePtr> probes;
    std::map<std::uint64_t, ProbePtr> before = std::exchange(probes_, {});
    for (const agents::MemberInfo& member : members_) {
      const ProbePtr known = before[member.incarnation];
      probes.push_back(probes_[member.incarnation] = known ? known : std::make_shared<MemberProbe>());
      status_.ask(probes.back(), member, *dialler_);
    }
    const std::vector<MemberProbe> seen = status_.await(probes, timeout);
    std::vector<Value> rows;
    for (std::size_t i = 0; i != seen.size(); ++i) rows.push_back(row_of(members_[i], seen[i]));
    if (const auto first =
            std::ranges::find_if(seen, [](const MemberProbe& each) { return each.report.has_value(); });
        first != seen.end())
      take_roster(*first->report);
    return Value::list(std::move(rows));
  }

 private:
  using MemberProbe = agents::StatusProbes::Probe;
  using ProbePtr = agents::StatusProbes::ProbePtr;

  std::shared_ptr<agents::Authenticator> make_authenticator(std::string group_id) {
    agents::Credentials credentials{secret_.token, std::move(group_id), -1, {options_.credit_bytes}};
    return authenticators_.emplace_back(
        std::make_shared<agents::Authenticator>(engine_, loop_, std::move(credentials), secret_.tls));
  }

  void follow(const wire::Report& report, const std::string& home) {
    home_ = home;
    take_roster(report);
    std::vector<std::shared_ptr<Transport>> transports = {tcp_,
                                                          std::make_shared<transport::ShmTransport>(loop_)};
    if (auto pipes = transport::make_tensorpipe_transport(tcp_, [](LogLevel, const std::string&) {}))
      transports.push_back(pipes);
    if (auto ucx = transport::make_ucx_transport(tcp_, {})) transports.push_back(ucx);
    dialler_.emplace(
        engine_,
        make_authenticator(agents::group_id(
            "calls", {.master_port = options_.master_port, .job_id = report.job_id, .group = report.group})),
        std::move(transports), agents::Purpose::observing);
  }

  void take_roster(const wire::Report& report) {
    members_.clear();
    for (const wire::Member& member : report.members)
      members_.push_back(agents::from_wire(member).with_hosts(home_));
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
  agents::StatusProbes status_;
};

Observer::Observer(Options options, bool with_stacks)
    : impl_(std::make_unique<Impl>(std::move(options), with_stacks)) {
  impl_->attach();
}
Observer::~Observer() = default;
Value Observer::look(Duration timeout) { return impl_->look(timeout); }

}  // namespace tensorcall::detail
