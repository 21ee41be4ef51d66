// The longest that earlier calls can make a request wait: quick calls have left a connection unarmed, and the
// thread that should read it has gone away.
#include <chrono>
#include <memory>
#include <semaphore>
#include <thread>

#include "bench/agent/scenarios.h"

namespace tensorcall::bench {
namespace {

using namespace std::chrono_literals;

// Both are longer than a tick.
constexpr auto kQuickRun = 4ms;
constexpr auto kAbsence = 4ms;
// So that the request comes after the thread has gone.
constexpr auto kHeadStart = 50us;
constexpr int kTimesLongerForRuns = 20;

void call_quickly(const Caller& caller, int peer) {
  for (const auto end = std::chrono::steady_clock::now() + kQuickRun; std::chrono::steady_clock::now() < end;)
    caller.call(peer, "return", false);
}

void serve_return(ProcessGroupAgent& agent) {
  agent.serve("return", [](bool is_late) {
    if (is_late) std::this_thread::sleep_for(kAbsence);
  });
}

void serve_absences(ProcessGroupAgent& agent, std::size_t /*bytes*/) {
  serve_return(agent);
  agent.serve("call_and_leave", [&agent](int client) {
    call_quickly(agent, client);
    agent.call(client, "leaving");
    std::this_thread::sleep_for(kAbsence);
  });
}

// `provoke` returns once the absence has begun, with a future for its end.
template <class Provoke>
Counters time_after(ProcessGroupAgent& agent, const Trial& trial, Provoke provoke) {
  Sampler sampler(kTimesLongerForRuns * trial.duration);
  while (!sampler.done()) {
    Future<void> absence = provoke();
    std::this_thread::sleep_for(kHeadStart);
    sampler.start();
    agent.call(kServer, "return", false);
    sampler.stop();
    absence.get();
  }
  return counters_of(sampler.latency());
}

Counters measure_idle_lease(ProcessGroupAgent& agent, const Trial& trial) {
  const auto has_left = std::make_shared<std::binary_semaphore>(0);
  serve_return(agent);
  agent.serve("leaving", [has_left] { has_left->release(); });
  return time_after(agent, trial, [&] {
    Future<void> absence = agent.call_async<void>(kServer, "call_and_leave", agent.rank());
    has_left->acquire();
    return absence;
  });
}

Counters measure_blocked_handler(ProcessGroupAgent& agent, const Trial& trial) {
  return time_after(agent, trial, [&] {
    call_quickly(agent, kServer);
    return agent.call_async<void>(kServer, "return", true);
  });
}

}  // namespace

std::vector<AgentScenario> unattended_scenarios() {
  return {{"unattended", "tensorcall_lease", serve_absences, measure_idle_lease, {8}},
          {"unattended", "tensorcall_handler", serve_absences, measure_blocked_handler, {8}}};
}

}  // namespace tensorcall::bench
