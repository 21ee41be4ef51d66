// Tells the receivers of one version where to get each parcel of it, so that the publisher sends each about
// once and the receivers pass it on. One thread at a time.
//
// Nothing is ever declared dead here. To each receiver, a transfer that has taken several times as long as
// its own do is overdue, and no longer counts: the parcel is asked for elsewhere, and the first copy wins. So
// a slow or frozen receiver costs the others that long, once.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <set>
#include <unordered_map>
#include <vector>

#include "training/condition.h"
#include "training/sync/messages.h"

namespace tensorcall::training {

class Swarm {
 public:
  using Lease = std::uint64_t;
  // Equal for parcels with the same bytes.
  using ParcelId = std::uint64_t;

  // Transfers that one holder makes, and that one receiver takes, at once.
  static constexpr std::size_t kAtOnce = 4;
  static constexpr Duration kShortestTimeout = std::chrono::milliseconds(200);

  // `selection` names the blocks that it wants, if it wants them whole, and is otherwise 0.
  void join(Lease lease, Holder relay, std::uint64_t selection, const std::vector<ParcelId>& parcels,
            Duration timeout);
  // What that receiver should start now.
  std::vector<Assignment> assign(Lease lease, Clock::time_point now);
  void report(Lease lease, const Assignment& assignment, bool has_arrived, Clock::time_point now);
  // It has all of its parcels, though its last reports may be on their way.
  void finish(Lease lease);
  void leave(Lease lease);

  // A receiver that has all of that selection in its own tensors.
  void add_seed(std::uint64_t selection, Holder relay);
  void forget(int rank);

 private:
  struct Transfer {
    Lease receiver;
    std::size_t parcel;
    ParcelId id;
    Holder holder;
    Clock::time_point start;
  };
  struct Receiver {
    Holder relay;
    std::uint64_t selection = 0;
    std::vector<ParcelId> parcels;
    std::set<std::size_t> lacking;
    // Those that have failed it.
    std::set<Holder> avoided;
    // Of its transfers, or zero.
    Duration usual_time{};
    // After so long without a parcel, it gives up.
    Duration timeout{};
  };
  // The transfers under way, as one receiver sees them.
  class Traffic;

  static Duration timeout_of(const Receiver& receiver) noexcept;

  std::map<Lease, Receiver> receivers_;
  std::vector<Transfer> transfers_;
  std::unordered_map<ParcelId, std::vector<Holder>> holders_;
  std::unordered_map<std::uint64_t, std::vector<Holder>> seeds_;
};

}  // namespace tensorcall::training
