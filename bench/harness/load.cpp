#include "bench/harness/load.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <numeric>
#include <optional>
#include <stdexcept>
#include <thread>

#include "bench/harness/child_process.h"

namespace tensorcall::bench {
namespace {

// Long enough for each client of a crowd to have many turns on a core.
constexpr int kTimesLonger = 5;

struct Board {
  struct alignas(128) Count {
    std::atomic<std::uint64_t> answered;
  };
  std::array<Count, kCrowd.clients> counts;
};

Counters count_calls(const std::string& scenario, const Load& load, const Trial& trial) {
  const int client_count = load.clients;
  const std::size_t space = trial.address.find(' ');
  const std::string address = trial.address.substr(0, space);
  std::optional<Shared<WorkAccount>> account;
  if (!load.work.is_empty()) account.emplace(trial.address.substr(space + 1));

  const Shared<Board> board;
  std::list<ChildProcess> clients;
  for (int client = 0; client < client_count; ++client) {
    clients.emplace_back(std::vector<std::string>{"--assist", scenario, "--with", address,
                                                  std::to_string(client), board.path()});
  }
  const auto counts_after = [&](Seconds time) {
    std::this_thread::sleep_for(time);
    if (std::ranges::any_of(clients, &ChildProcess::has_exited)) throw std::runtime_error("a client failed");
    std::vector<double> counts(client_count);
    for (int i = 0; i < client_count; ++i) counts[i] = static_cast<double>(board->counts[i].answered);
    return counts;
  };
  while (std::ranges::min(counts_after(Seconds(0.01))) == 0) {
  }

  const std::vector<double> before = counts_after(trial.duration);
  const auto reading = account ? (*account)->read() : WorkAccount::Reading();
  const auto start = std::chrono::steady_clock::now();
  std::vector<double> calls = counts_after(kTimesLonger * trial.duration);
  const Seconds time = std::chrono::steady_clock::now() - start;
  std::ranges::transform(calls, before, calls.begin(), std::minus());
  const double total = std::reduce(calls.begin(), calls.end());
  Counters counters = {{"calls_per_s", total / time.count()},
                       {"least_percent", 100 * std::ranges::min(calls) * client_count / total}};
  if (account) {
    const Occupancy occupancy = (*account)->since(reading);
    counters["handlers_at_once"] = occupancy.handlers_at_once;
    counters["handler_cores"] = occupancy.handler_cores;
  }
  return counters;
}

}  // namespace

Scenario under(const Load& load, const std::string& contender, std::function<void(std::size_t)> serve,
               Drive drive) {
  const std::string name = fmt::format("{}/{}", load.section, contender);
  return {.name = name,
          .serve = std::move(serve),
          .measure = [=](const Trial& trial) { return count_calls(name, load, trial); },
          .sizes = {sizeof(Stamp)},
          .assist =
              [drive = std::move(drive)](const std::vector<std::string>& with) {
                const int client = std::stoi(with.at(1));
                const Shared<Board> board(with.at(2));
                Meter meter(board->counts.at(client).answered);
                announce("started");
                drive(with[0], client, meter);
              }};
}

}  // namespace tensorcall::bench
