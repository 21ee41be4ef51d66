#include <algorithm>
#include <set>

#include <tensorcall/training/clients.h>

#include "training/random.h"
#include "training/service.h"

namespace tensorcall::training {

// Floyd's algorithm, whose work does not depend on `total`.
Clients sample_clients(std::int64_t total, std::int64_t count, std::uint64_t seed, std::uint64_t round) {
  if (total < 0 || count < 0) misuse("cannot sample {} of {} clients", count, total);
  Random random(seed, round);
  std::set<std::int64_t> chosen;
  for (std::int64_t last = total - std::min(count, total); last != total; ++last) {
    if (!chosen.insert(static_cast<std::int64_t>(random.below(last + 1))).second) chosen.insert(last);
  }
  return {chosen.begin(), chosen.end()};
}

Clients sample_clients(Clients available, std::int64_t count, std::uint64_t seed, std::uint64_t round) {
  std::ranges::sort(available);
  available.erase(std::unique(available.begin(), available.end()), available.end());
  Clients chosen = sample_clients(std::ssize(available), count, seed, round);
  for (std::int64_t& client : chosen) client = available[client];
  return chosen;
}

}  // namespace tensorcall::training
