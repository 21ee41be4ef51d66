// A publisher's side of the pulls that are under way. Each has a lease, which keeps its version readable.
// Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "training/service.h"
#include "training/sync/parcel.h"
#include "training/sync/snapshot.h"
#include "training/sync/swarm.h"

namespace tensorcall::training {

class PullServer {
 public:
  // The agent keeps it until it leaves.
  static std::shared_ptr<PullServer> serve(const Service& service);

  // The lease lapses once its receiver has been silent for `timeout`, and a later version is published.
  std::uint64_t open(int rank, std::shared_ptr<const Snapshot> version, Duration timeout);
  void end_lapsed_leases();
  // In bytes a second, of the receiver that has had the fastest pull lately, or 0.
  double fastest_link();

 private:
  using Assignments = std::vector<Assignment>;
  using Lock = std::unique_lock<std::mutex>;

  struct Lease {
    int rank;
    std::shared_ptr<const Snapshot> version;
    std::shared_ptr<Swarm> swarm;
    Duration timeout;
    Clock::time_point lapses;
    // These three come with `list`.
    std::shared_ptr<const Blocks> blocks;
    std::uint64_t base = 0;
    std::uint64_t selection = 0;
    // A pull joins once for each bucket, and calls of an earlier join may still come.
    std::uint64_t join = 0;
    // Its question what to fetch next.
    std::optional<Responder<Assignments>> waiting;
  };

  Lease& renew(std::uint64_t id);
  LayoutPatch on_layout(std::uint64_t id, std::uint64_t base);
  Bytes on_list(std::uint64_t id, std::uint64_t base, const Selection& selection);
  Parcel on_read(std::uint64_t id, const Bytes& wanted);
  void on_join(Responder<Assignments> responder, std::uint64_t id, std::uint64_t join, std::uint64_t relay,
               bool wants_whole_blocks, const Bytes& parcels);
  void on_next(Responder<Assignments> responder, std::uint64_t id, std::uint64_t join);
  void on_report(std::uint64_t id, std::uint64_t join, const std::optional<Assignment>& assignment,
                 bool has_arrived);
  void on_close(std::uint64_t id, bool has_finished, std::uint64_t seed, double link_rate);
  void on_left(int rank);
  template <class Choose>
  void end_leases(Lock lock, Choose choose);
  void await_work(Lock lock, std::uint64_t id, Responder<Assignments> responder);
  void answer_waiting(Lock lock, std::uint64_t first);

  std::mutex mutex_;
  std::map<std::uint64_t, Lease> leases_;
  std::uint64_t last_lease_ = 0;
  std::uint64_t last_tried_ = 0;
  // That of the latest version that has been opened.
  std::shared_ptr<Swarm> swarm_;
  std::uint64_t swarms_version_ = 0;
  std::map<int, double> link_rates_;
};

}  // namespace tensorcall::training
