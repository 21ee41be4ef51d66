// A receiver's side of a ModelSync: the version that it holds, and the ways to get the next. Thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "training/sync/call_mutex.h"
#include "training/sync/download.h"
#include "training/sync/own_copy.h"

namespace tensorcall::training {

// A version that has been fetched for a model, and is not in it yet.
struct Fetched {
  Listings listings;
  PullOptions options;
  FetchedBlocks blocks;
  std::size_t bytes = 0;
  // What the replica held then.
  Listings after;
  // As this goes, the relay lets go of the blocks too.
  std::shared_ptr<void> relayed;
};

class Replica {
 public:
  // One pull's leases.
  struct Pull {
    std::uint64_t number() const noexcept { return sources.front().opened().stamp.number; }

    const Service service;
    std::vector<Source> sources;
    Catalog catalog;
  };

  Replica(Service service, std::vector<int> publishers, bool keeps_copy)
      : service_(std::move(service)), publishers_(std::move(publishers)), keeps_copy_(keeps_copy) {}

  Version pull(const PullOptions& options);
  std::uint64_t pull_into(const TensorDict& model, const PullOptions& options);
  Fetched prefetch(const TensorDict& model, const PullOptions& options);
  std::uint64_t apply(Fetched fetched, const TensorDict& model);

  void seed_from_devices(bool is_allowed) { relay_->device_seed().allow(is_allowed); }
  bool is_torn() const noexcept { return is_torn_; }
  bool has_missed_a_round() const noexcept { return has_missed_a_round_; }

  // For BucketPull.

  bool keeps_copy() const noexcept { return keeps_copy_; }
  Pull open(const PullOptions& options, bool may_read_live = false);
  // Brings the own copy up to date, and returns its layout and the version's listings.
  std::pair<Layout, Listings> pull_copy(const PullOptions& options, const ChooseRegion& choose);
  // Throws UsageError if the copy is of another version or other regions by now.
  TensorDict clone_copy(const Layout& layout, const Listings& listings, std::size_t first, std::size_t end);
  // The relay keeps `window` bytes.
  void fill(Pull& pull, PullTarget& bucket, std::size_t model_bytes, std::size_t window);
  void hold(Listings listings);

  // For Uploader: calls `use(listing, copy)` while no pull changes them. Either may be null. From now on,
  // this keeps a copy, since its user trains the model and may well want the version again.
  template <class Use>
  auto with_base(Use use) {
    const std::unique_lock turn = take_turn({});
    keeps_copy_ = true;
    const Listings held = known();
    return use(held.empty() ? nullptr : held.front(), copy_of_ == held ? copy_.get() : nullptr);
  }

 private:
  Listings known();
  std::unique_lock<CallMutex> take_turn(const PullOptions& options);
  void make_copy(Catalog& catalog, const Layout& layout, const Listings& listings);
  // Returns with the turn taken.
  Pull open_in_turn(const PullOptions& options, std::unique_lock<CallMutex>& turn,
                    bool may_read_live = false);
  std::uint64_t read_live(Pull& pull, const TensorDict& model, const Layout& layout,
                          const PullOptions& options);
  std::uint64_t download_into(Pull& pull, const TensorDict& model, const Layout& layout,
                              const PullOptions& options);
  PullTarget::Contents likely_contents();
  Listings pull_copy(const PullOptions& options, const ChooseRegion& choose,
                     std::unique_lock<CallMutex>& turn);
  bool try_to_apply(const Fetched& fetched, const TensorDict& model);
  void update_copy(Pull& pull, const Layout& layout, const Listings& listings, PullTarget* seed);
  void update(Pull& pull, PullTarget& destination, PullTarget::Contents contents, bool is_users);
  Relay* relay_for(std::size_t model_bytes, std::span<const Need> needs);
  void offer_to_relay(Pull& pull, const PullTarget& destination, const FetchedBlocks& pending = {});
  template <class Write>
  void tearing(Write write);

  const Service service_;
  const std::vector<int> publishers_;
  const std::shared_ptr<Relay> relay_ = std::make_shared<Relay>();
  std::atomic<bool> has_missed_a_round_{false};
  std::atomic<bool> is_torn_{false};
  std::atomic<bool> keeps_copy_;

  std::mutex mutex_;
  Listings held_;

  // Held while tensors are read and then written, since a delta that is applied twice undoes itself. It also
  // guards these two.
  CallMutex turn_;
  std::unique_ptr<OwnCopy> copy_;
  // Empty unless the copy is whole.
  Listings copy_of_;
};

}  // namespace tensorcall::training
