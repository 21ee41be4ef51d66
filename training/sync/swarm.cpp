#include "training/sync/swarm.h"

#include <algorithm>
#include <span>

namespace tensorcall::training {
namespace {

// A receiver takes only so many from one holder, so that it has room for what only the others can send.
constexpr std::size_t kFromOneHolder = Swarm::kAtOnce / 2;
constexpr std::size_t kFromPublisher = 2 * Swarm::kAtOnce;
// Receivers take parcels in about the same order, so a relay needs only its latest ones at hand.
constexpr std::size_t kLookAhead = 32;
// Of a parcel's holders, and of the seeds, the latest so many are considered.
constexpr std::size_t kCandidates = 16;
constexpr Duration kFirstTimeout = std::chrono::seconds(1);

constexpr Holder kPublisher{};

}  // namespace

class Swarm::Traffic {
 public:
  // What a parcel's relays can do for the receiver.
  struct Offer {
    std::optional<Holder> idlest;
    bool exists = false;
  };

  Traffic(const std::vector<Transfer>& transfers, Lease receiver, Clock::time_point overdue)
      : receiver_(receiver), overdue_(overdue) {
    for (const Transfer& transfer : transfers) add(transfer);
  }

  void add(const Transfer& transfer) {
    const bool is_live = transfer.start >= overdue_;
    const bool is_own = transfer.receiver == receiver_;
    Load& load = loads_[transfer.holder];
    Parcel& parcel = parcels_[transfer.id];
    load.live += static_cast<std::size_t>(is_live);
    parcel.is_moving |= is_live;
    if (!is_live) load.late_for.insert(transfer.receiver);
    if (!is_own) return;
    ++load.own;
    parcel.is_coming |= is_live;
    parcel.is_from_publisher |= transfer.holder == kPublisher;
    own_ += static_cast<std::size_t>(is_live);
  }

  bool is_full() const noexcept { return own_ >= kAtOnce; }
  bool is_coming(ParcelId id) const { return find(parcels_, id).is_coming; }
  bool is_untouched(ParcelId id) const { return !parcels_.contains(id); }
  bool is_stuck(ParcelId id) const {
    const Parcel& parcel = find(parcels_, id);
    return !parcel.is_moving && !parcel.is_from_publisher;
  }
  // A receiver that is slow to pass parcels on leaves the first copies to the others, if it has other work.
  bool has_room_on_publisher(const Holder& own_relay, bool is_alone) const {
    if (own_ != 0 && find(loads_, own_relay).late_for.size() > 1) return false;
    const Load& load = find(loads_, kPublisher);
    return load.live < kFromPublisher && load.own < (is_alone ? kAtOnce : kFromOneHolder);
  }

  void consider(const std::vector<Holder>& holders, const Receiver& receiver, Offer& offer) const {
    for (const Holder& holder : std::span(holders).last(std::min(holders.size(), kCandidates))) {
      const Load& load = find(loads_, holder);
      if (holder == receiver.relay || load.late_for.contains(receiver_) || receiver.avoided.contains(holder))
        continue;
      offer.exists = true;
      if (load.live >= kAtOnce || load.own >= kFromOneHolder) continue;
      if (!offer.idlest || load.live <= find(loads_, *offer.idlest).live) offer.idlest = holder;
    }
  }

 private:
  struct Load {
    std::size_t live = 0;
    std::set<Lease> late_for;
    // Its transfers to the receiver.
    std::size_t own = 0;
  };
  struct Parcel {
    bool is_moving = false;
    // These are of its transfers to the receiver.
    bool is_coming = false;
    bool is_from_publisher = false;
  };

  template <class Map>
  static const typename Map::mapped_type& find(const Map& map, const typename Map::key_type& key) {
    static const typename Map::mapped_type none{};
    const auto found = map.find(key);
    return found != map.end() ? found->second : none;
  }

  const Lease receiver_;
  const Clock::time_point overdue_;
  std::map<Holder, Load> loads_;
  std::map<ParcelId, Parcel> parcels_;
  std::size_t own_ = 0;
};

void Swarm::join(Lease lease, Holder relay, std::uint64_t selection, const std::vector<ParcelId>& parcels,
                 Duration timeout) {
  std::erase_if(transfers_, [&](const Transfer& transfer) { return transfer.receiver == lease; });
  Receiver& receiver = receivers_[lease];
  receiver.relay = relay;
  receiver.selection = selection;
  receiver.parcels = parcels;
  receiver.timeout = timeout;
  receiver.lacking.clear();
  for (std::size_t i = 0; i != parcels.size(); ++i) receiver.lacking.insert(receiver.lacking.end(), i);
}

std::vector<Assignment> Swarm::assign(Lease lease, Clock::time_point now) {
  const auto found = receivers_.find(lease);
  if (found == receivers_.end()) return {};
  const Receiver& receiver = found->second;
  Traffic traffic(transfers_, lease, now - timeout_of(receiver));
  const auto seeds = seeds_.find(receiver.selection);

  // The publisher's link is the one that no other can stand in for, so what only it has comes first.
  const auto choose = [&]() -> std::optional<Assignment> {
    std::optional<Assignment> relayed;
    std::optional<Assignment> stuck;
    const bool has_room = traffic.has_room_on_publisher(receiver.relay, receivers_.size() == 1);
    for (std::size_t seen = 0; const std::size_t parcel : receiver.lacking) {
      if (seen++ == kLookAhead) break;
      const ParcelId id = receiver.parcels[parcel];
      if (traffic.is_coming(id)) continue;
      Traffic::Offer offer;
      if (const auto holders = holders_.find(id); holders != holders_.end())
        traffic.consider(holders->second, receiver, offer);
      if (seeds != seeds_.end()) traffic.consider(seeds->second, receiver, offer);
      if (offer.idlest && !relayed) relayed = {parcel, *offer.idlest};
      if (offer.exists || !has_room) continue;
      if (traffic.is_untouched(id)) return Assignment{parcel, kPublisher};
      if (!stuck && traffic.is_stuck(id)) stuck = {parcel, kPublisher};
    }
    return relayed ? relayed : stuck;
  };

  std::vector<Assignment> assignments;
  while (!traffic.is_full()) {
    const std::optional<Assignment> next = choose();
    if (!next) break;
    transfers_.push_back({lease, next->parcel, receiver.parcels[next->parcel], next->holder, now});
    traffic.add(transfers_.back());
    assignments.push_back(*next);
  }
  return assignments;
}

void Swarm::report(Lease lease, const Assignment& assignment, bool has_arrived, Clock::time_point now) {
  const auto found = std::ranges::find_if(transfers_, [&](const Transfer& transfer) {
    return transfer.receiver == lease && transfer.parcel == assignment.parcel &&
           transfer.holder == assignment.holder;
  });
  if (found == transfers_.end()) return;
  const Transfer transfer = *found;
  transfers_.erase(found);
  Receiver& receiver = receivers_.at(lease);
  if (!has_arrived) return void(receiver.avoided.insert(transfer.holder));
  if (receiver.lacking.erase(transfer.parcel) == 0) return;
  holders_[transfer.id].push_back(receiver.relay);
  const Duration time = now - transfer.start;
  // One slow holder must not teach the receiver to wait for it.
  receiver.usual_time = receiver.usual_time == Duration::zero()
                            ? time
                            : (7 * receiver.usual_time + std::min(time, timeout_of(receiver))) / 8;
}

void Swarm::finish(Lease lease) {
  const auto found = receivers_.find(lease);
  if (found == receivers_.end()) return;
  Receiver& receiver = found->second;
  for (const std::size_t parcel : std::exchange(receiver.lacking, {}))
    holders_[receiver.parcels[parcel]].push_back(receiver.relay);
}

void Swarm::leave(Lease lease) {
  std::erase_if(transfers_, [&](const Transfer& transfer) { return transfer.receiver == lease; });
  receivers_.erase(lease);
}

void Swarm::add_seed(std::uint64_t selection, Holder relay) {
  std::vector<Holder>& seeds = seeds_[selection];
  if (std::ranges::find(seeds, relay) == seeds.end()) seeds.push_back(relay);
}

void Swarm::forget(int rank) {
  for (auto* lists : {&holders_, &seeds_}) {
    for (auto& [id, holders] : *lists)
      std::erase_if(holders, [&](const Holder& holder) { return holder.rank == rank; });
  }
}

Duration Swarm::timeout_of(const Receiver& receiver) noexcept {
  const Duration timeout = receiver.usual_time == Duration::zero()
                               ? kFirstTimeout
                               : std::max(4 * receiver.usual_time, kShortestTimeout);
  return std::min(timeout, receiver.timeout / 3);
}

}  // namespace tensorcall::training
