#include "tests/simulation/member.h"

#include <set>
#include <thread>

#include <fmt/core.h>

#include "agents/group.h"
#include "tests/simulation/handlers.h"
#include "tests/simulation/script.h"

namespace tensorcall::simulation {
namespace {

using Stage = Process::Stage;

Options options_of(const Process& process) {
  const Scenario& scenario = process.world.scenario;
  Options options = options_for(*process.host);
  options.rank = process.rank;
  options.elastic = scenario.has(Feature::elastic);
  if (!options.elastic) options.world_size = scenario.ranks;
  options.failover = scenario.failover;
  options.join_timeout = 10s;
  options.call_timeout = kCallTimeout;
  options.heartbeat_timeout = kHeartbeatTimeout;
  options.eviction_timeout = kEvictionTimeout;
  options.credit_bytes = scenario.credit_bytes;
  options.backlog_bytes = scenario.backlog_bytes;
  options.max_running_handlers = scenario.max_running_handlers;
  if (!scenario.spins) options.spin = {};
  return options;
}

void check_member_changes(Process& process) {
  process.agent->watch_members([&process, present = std::set<int>()](const MemberChange& change) mutable {
    const int rank = change.member.rank;
    const bool joins = change.kind == MemberChange::Kind::joined;
    const std::string what =
        fmt::format("rank {} hears that rank {} has {}", process.rank, rank, joins ? "joined" : "left");
    kernel::trace(what);
    if (joins ? !present.insert(rank).second : present.erase(rank) == 0)
      kernel::fail("membership: " + what + " once more");
    World& world = process.world;
    if (joins) world.history.on_hearing_of(process.rank, rank);
    const bool has_cause = world.history.has_had_faults() || world.processes[rank].stage >= Stage::leaving;
    if (!joins && !has_cause) kernel::fail("membership: " + what + ", which it has not");
  });
}

// With faults, the pauses spread the calls over the time in which those last.
void run_client(Process& process) {
  Script script(process);
  const bool spreads = process.world.scenario.faults != 0;
  for (int bursts = 1 + kernel::random().below(3); bursts > 0; --bursts) {
    kernel::sleep_for(kernel::random().up_to(spreads && kernel::random().one_in(2) ? 2s : 5ms));
    script.run(1 + kernel::random().below(10));
  }
}

void work(Process& process, CollectiveRounds* collectives) {
  std::vector<std::thread> clients(kernel::random().pick({0, 1, 1, 2}));
  for (std::thread& client : clients) client = std::thread(run_client, std::ref(process));
  if (collectives != nullptr) collectives->take_part(process);
  for (std::thread& client : clients) client.join();
}

void leave(Process& process) {
  World& world = process.world;
  const bool is_elastic = world.scenario.has(Feature::elastic);
  process.stage = Stage::settling;
  if (world.scenario.settles) World::await([&] { return world.has_settled; });
  // Only rank 0 takes newcomers in.
  if (is_elastic && process.rank == 0) World::await([&] { return world.have_reached(Stage::working); });
  kernel::trace("shuts down");
  process.stage = Stage::leaving;
  // In a fixed group, a member leaves before the others are done only if it has lost them.
  if (is_elastic) world.history.separate(History::Cause::leaving, only(process.rank), kAllRanks, kNever);
  process.agent->shutdown();
}

void live(Process& process, CollectiveRounds* collectives) {
  World& world = process.world;
  ProcessGroupAgent agent(options_of(process));
  process.agent = &agent;
  if (world.scenario.shares_lock) detail::Group::of(agent).engine().scheduler().expect_shared_lock();
  serve_functions(process);
  CollectiveRounds::serve_blocker(process);
  check_member_changes(process);
  try {
    Span& joining = world.history.on_joining(process.rank);
    agent.join();
    joining.end = kernel::now();
    kernel::trace("has joined");
    if (collectives == nullptr) world.history.end_absence(process.rank, kernel::now() + kRecoveryTime);
    process.stage = Stage::working;
    work(process, collectives);
    leave(process);
  } catch (const Error& error) {
    kernel::trace(error.what());

    if (!world.history.has_had_faults())
      kernel::fail(fmt::format("membership: rank {} fails with {}", process.rank, error.what()));
  }
  kernel::trace("has left");
  process.stage = Stage::leaving;
  if (world.history.has_had_faults())
    world.history.separate(History::Cause::leaving, only(process.rank), kAllRanks, kNever);
}

}  // namespace

Options options_for(Host& host) {
  Options options;
  options.token = "the token of a simulated group";
  options.custom_transports = {std::shared_ptr<Transport>(&host, [](Transport* /*host*/) {})};
  options.transports = {host.name()};
  options.rendezvous_transport = host.name();
  options.rendezvous_port = 29500;
  // With a range of ports, rank 0 does not listen for observers over TCP.
  options.port_range = {20000, 20100};
  options.log_level = LogLevel::info;
  options.log = [](LogLevel /*level*/, std::string_view line) {
    kernel::trace(fmt::format("logs {}", line));
  };
  return options;
}

void start_member(World& world, int rank, Time time, CollectiveRounds* collectives) {
  Process& process = world.processes.emplace_back(Process{world, rank});
  std::thread([&process, time, collectives] {
    kernel::sleep_until(time);
    process.id = kernel::enter_new_process(fmt::format("rank {}", process.rank));
    process.host = new Host(process.world.network, process.rank);
    live(process, collectives);
    process.stage = Stage::gone;
  }).detach();
}

}  // namespace tensorcall::simulation
