#include <algorithm>
#include <cmath>
#include <set>

#include <tensorcall/training/clients.h>

#include "training/service.h"

namespace tensorcall::training {
namespace {

// How far past an even share a worker may go for clients that it holds.
constexpr double kSlack = 1.1;

struct Workload {
  double size = 0;
  // So that clients of no size are spread too.
  std::size_t clients = 0;
  int worker = 0;

  auto operator<=>(const Workload&) const = default;  // NOLINT(modernize-use-nullptr)
};

}  // namespace

// The largest go first, so that the small ones can even out what is left.
std::map<int, Clients> assign_clients(const std::map<std::int64_t, double>& sizes,
                                      const std::map<int, Clients>& workers) {
  if (workers.empty()) misuse("there is no worker to assign clients to");
  std::vector<std::pair<std::int64_t, double>> clients(sizes.begin(), sizes.end());
  double total = 0;
  for (const auto& [client, size] : clients) {
    if (!std::isfinite(size) || size < 0) misuse("client {} has the size {}", client, size);
    total += size;
  }
  std::ranges::stable_sort(clients, std::greater(), &std::pair<std::int64_t, double>::second);
  const double largest = clients.empty() ? 0 : clients.front().second;
  const double limit = kSlack * std::max(largest, total / static_cast<double>(workers.size()));

  std::map<int, Clients> assigned;
  std::map<int, Workload> loads;
  std::set<Workload> by_load;
  std::map<std::int64_t, std::vector<int>> holders;
  for (const auto& [worker, held] : workers) {
    assigned[worker];
    by_load.insert(loads[worker] = {.worker = worker});
    for (const std::int64_t client : held) {
      if (sizes.contains(client)) holders[client].push_back(worker);
    }
  }
  for (const auto& [client, size] : clients) {
    const std::vector<int>& own = holders[client];
    const auto holder = std::ranges::min_element(own, {}, [&](int worker) { return loads[worker]; });
    const bool stays = holder != own.end() && loads[*holder].size + size <= limit;
    Workload& load = loads[stays ? *holder : by_load.begin()->worker];
    by_load.erase(load);
    load.size += size;
    ++load.clients;
    by_load.insert(load);
    assigned[load.worker].push_back(client);
  }
  // Those that it holds come first, so that the others load meanwhile.
  for (auto& entry : assigned) {
    std::stable_partition(entry.second.begin(), entry.second.end(), [&](std::int64_t client) {
      return std::ranges::count(holders[client], entry.first) != 0;
    });
  }
  return assigned;
}

}  // namespace tensorcall::training
