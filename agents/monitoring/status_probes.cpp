#include "agents/monitoring/status_probes.h"

#include <filesystem>
#include <thread>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "agents/config/validate_options.h"
#include "agents/rendezvous/root_address.h"
#include "core/trace/text.h"
#include "serde/control/control.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRankZeroTimeout = 3s;

std::vector<std::string> find_hosts(const Options& options) {
  const auto root_address = find_root_address(options);
  for (const core::Time end = core::after(kRankZeroTimeout); core::Clock::now() < end;
       std::this_thread::sleep_for(5ms)) {
    if (std::vector<std::string> hosts = root_address->poll().hosts; !hosts.empty()) return hosts;
  }
  throw JoinError("rank 0 was not found " + root_address->describe_failure({}));
}

// Jobs of one user may share a MASTER_PORT. Machines may know a file by different paths.
std::optional<std::string> difference(const wire::Report& report, const Options& options) {
  const auto name_of = [](const std::string& path) { return std::filesystem::path(path).filename(); };
  // A job under Slurm may have taken all of the launcher's id, the first part or none.
  const detail::LauncherHints& hints = options.launcher_hints;
  const bool may_be_step = hints.step_id.empty() || (hints.job_id + hints.step_id).starts_with(report.job_id);
  if (!(options.job_id.empty() ? may_be_step : options.job_id == report.job_id) ||
      (!options.rendezvous_file.empty() &&
       name_of(options.rendezvous_file) != name_of(report.rendezvous_file)))
    return "the group there has another job id or rendezvous file";
  if (report.group == options.group) return std::nullopt;
  if (report.group.empty()) return "the group there has no name";
  return fmt::format("the group there is named '{}': give that as its group",
                     core::escaped_name(report.group));
}

}  // namespace

template <class Change>
void StatusProbes::change(Change make) {
  const std::lock_guard lock(mutex_);
  make();
  changed_.notify_all();
}

StatusProbes::Found StatusProbes::find_groups(const Options& options, Authenticator& authenticator,
                                              Transport& tcp) {
  Found found{.refusal = "no group answers. One with a port range needs TENSORCALL_OBSERVER_PORT"};
  for (const std::string& host : find_hosts(options)) {
    std::vector<ProbePtr> candidates;
    for (const std::uint16_t port : observer_ports(options)) {
      const ProbePtr& candidate =
          candidates.emplace_back(std::make_shared<Probe>(Probe{.is_dialling = true}));
      authenticator.connect(tcp, {host, port}, Purpose::observing, [this, candidate](HandshakeResult result) {
        open(candidate, std::move(result));
      });
    }
    // The first port is the likeliest, and a firewall may well leave the others silent. But if another
    // program has that port, the group must get just as long on a later one.
    const auto is_wanted = [&](const ProbePtr& each) {
      return each->report && !difference(*each->report, options);
    };
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kRankZeroTimeout, [&] {
      return std::ranges::all_of(candidates, &Probe::is_settled) ||
             (candidates.front()->is_settled() && std::ranges::any_of(candidates, is_wanted));
    });
    lock.unlock();
    for (const Probe& seen : await(candidates, 300ms)) {
      if (seen.link) seen.link->close("the observer has what it came for");
      const std::optional<std::string> other = seen.report ? difference(*seen.report, options) : std::nullopt;
      if (seen.report && !other) found.groups.push_back(*seen.report);
      if (other || seen.has_wrong_terms) found.refusal = other.value_or(seen.failure);
      found.is_final = found.is_final || seen.has_wrong_terms;
    }
    found.home = host;
    if (!found.groups.empty()) break;
  }
  return found;
}

// A member that is frozen gets one question, and not one for each look.
void StatusProbes::ask(const ProbePtr& probe, const MemberInfo& member, const Dialler& dialler) {
  std::unique_lock lock(mutex_);
  probe->report.reset();
  if (!probe->is_settled()) return;
  const std::shared_ptr<rpc::Link> link = probe->link;
  probe->is_asked = link != nullptr;
  const bool dials = probe->is_dialling = !link && member.can_be_dialled();
  lock.unlock();
  if (link) link->send_control(question_);
  if (!dials) return;
  dialler.dial(member, [this, probe, member](Dialled dialled) {
    std::erase_if(dialled.refusals, [&](const auto& each) { return !member.endpoints.contains(each.first); });
    if (!dialled.result.connection) dialled.result.refusal = describe(dialled.refusals);
    open(probe, std::move(dialled.result), dialled.transport);
  });
}

std::vector<StatusProbes::Probe> StatusProbes::await(const std::vector<ProbePtr>& probes, Duration timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return std::ranges::all_of(probes, &Probe::is_settled); });
  std::vector<Probe> copies;
  copies.reserve(probes.size());
  for (const ProbePtr& probe : probes) copies.push_back(*probe);
  return copies;
}

void StatusProbes::open(const ProbePtr& probe, HandshakeResult result, const std::string& transport) {
  const auto on_open = [=, this](rpc::Link& link) {
    change([&] { *probe = {.link = link.shared_from_this(), .transport = transport, .is_asked = true}; });
  };
  const auto on_message = [=, this](rpc::Link& /*link*/, const std::string& bytes) {
    auto report = serde::from_thrift<wire::Report>(std::as_bytes(std::span(bytes)));
    change([&] {
      probe->report = std::move(report);
      probe->is_asked = false;
    });
  };
  const auto on_close = [=, this](rpc::Link& /*link*/, const std::string& reason) {
    change([&] { *probe = {.failure = reason}; });
  };
  if (!result.connection)
    return change([&] { *probe = {.failure = result.refusal, .has_wrong_terms = result.final}; });
  const auto link = engine_->add_link("a member", result.rank, {on_open, on_message, on_close});
  link->attach(std::move(result.connection), result.peer_limits);
  link->send_control(question_);
}

std::string describe_search(const Options& options, const std::string& refusal) {
  return fmt::format("a group at {} with MASTER_PORT {}, on the ports {}: {}",
                     meets_through_store(options) ? options.rendezvous_file : options.master_addr,
                     options.master_port, fmt::join(observer_ports(options), ", "), refusal);
}

}  // namespace tensorcall::agents
