// Receivers on links of given rates, in simulated time.

#include "training/sync/swarm.h"

#include <numeric>

#include <gtest/gtest.h>

namespace tensorcall::training {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kParcelCount = 256;
constexpr Duration kStep = 2ms;

// In parcels a second. Rank 0 is the publisher.
struct Host {
  double up = 50;
  double down = 50;
  // From then on it does nothing.
  Duration freezes = kNoTimeout;

  std::set<std::size_t> held;
  std::size_t sent = 0;
  double seconds = 0;
};

struct Flow {
  int to;
  Assignment assignment;
  double left = 1;
};

// All flows speed up together, each until one of its two links is full.
void advance(const std::vector<Host>& hosts, std::vector<Flow>& flows, Duration time) {
  std::vector<double> room;
  for (const Host& host : hosts) {
    for (const double rate : {host.up, host.down})
      room.push_back(time < host.freezes ? rate * std::chrono::duration<double>(kStep).count() : 0);
  }
  const auto links_of = [](const Flow& flow) {
    return std::array{2 * flow.assignment.holder.rank, 2 * flow.to + 1};
  };
  while (true) {
    std::vector<Flow*> growing;
    std::vector<int> counts(room.size());
    for (Flow& flow : flows) {
      if (std::ranges::any_of(links_of(flow), [&](int link) { return room[link] < 1e-9; })) continue;
      growing.push_back(&flow);
      for (const int link : links_of(flow)) ++counts[link];
    }
    if (growing.empty()) return;
    double gain = 1;
    for (std::size_t link = 0; link != room.size(); ++link)
      gain = counts[link] == 0 ? gain : std::min(gain, room[link] / counts[link]);
    for (Flow* flow : growing) {
      flow->left -= gain;
      for (const int link : links_of(*flow)) room[link] -= gain;
    }
  }
}

// Returns once all but `ignored` have everything.
void distribute(std::vector<Host>& hosts, int ignored = 0) {
  Swarm swarm;
  std::vector<Swarm::ParcelId> ids(kParcelCount);
  std::iota(ids.begin(), ids.end(), 1);
  const int size = static_cast<int>(hosts.size());
  for (int rank = 1; rank != size; ++rank) swarm.join(rank, {rank, 1}, 1, ids, kNoTimeout);
  std::vector<Flow> flows;
  Duration time{};
  for (bool is_done = false; !is_done; time += kStep) {
    ASSERT_LT(time, 100s);
    is_done = true;
    for (int rank = 1; rank != size; ++rank) {
      if (hosts[rank].held.size() == kParcelCount || time >= hosts[rank].freezes) continue;
      is_done = is_done && rank == ignored;
      hosts[rank].seconds = std::chrono::duration<double>(time).count();
      for (const Assignment& each : swarm.assign(rank, Clock::time_point(time))) {
        ASSERT_TRUE(each.holder.rank == 0 || hosts[each.holder.rank].held.contains(each.parcel));
        flows.push_back({rank, each});
      }
    }
    advance(hosts, flows, time);
    std::erase_if(flows, [&](const Flow& flow) {
      if (flow.left > 0) return false;
      ++hosts[flow.assignment.holder.rank].sent;
      hosts[flow.to].held.insert(flow.assignment.parcel);
      swarm.report(flow.to, flow.assignment, true, Clock::time_point(time));
      return true;
    });
  }
}

// As a multiple of one transfer.
double time_of(const std::vector<Host>& hosts, int ignored = 0) {
  double longest = 0;
  for (std::size_t rank = 1; rank != hosts.size(); ++rank)
    longest = std::max(longest, std::cmp_equal(rank, ignored) ? 0 : hosts[rank].seconds);
  return longest * hosts[0].up / kParcelCount;
}

TEST(Swarm, ThePublisherSendsEachParcelOnceHoweverManyReceive) {
  for (const int receivers : {1, 6, 24}) {
    std::vector<Host> hosts(1 + receivers);
    distribute(hosts);
    EXPECT_LE(hosts[0].sent, 1.05 * kParcelCount) << receivers;
    EXPECT_LT(time_of(hosts), 1.4) << receivers;
  }
}

TEST(Swarm, AReceiverThatIsSlowOrFreezesCostsTheOthersLittle) {
  for (const Host& odd :
       {Host{.up = 2}, Host{.down = 2}, Host{.up = 2, .down = 2}, Host{.up = 20, .down = 20},
        Host{.freezes = 2ms}, Host{.freezes = 2s}, Host{.freezes = 5s}}) {
    std::vector<Host> hosts(7);
    hosts[3] = odd;
    distribute(hosts, 3);
    EXPECT_LE(hosts[0].sent, 1.1 * kParcelCount);
    EXPECT_LT(time_of(hosts, 3), 1.3);
  }
}

}  // namespace
}  // namespace tensorcall::training
