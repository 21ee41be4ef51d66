// Passes on to other receivers what this one has got: the latest parcels as they came, and whole blocks from
// the user's own tensors, which is how a newcomer catches up from a peer that keeps no copy. Thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "training/service.h"
#include "training/sync/device_seed.h"
#include "training/sync/messages.h"
#include "training/sync/parcel.h"

namespace tensorcall::training {

class Relay : public std::enable_shared_from_this<Relay> {
 public:
  // Where a block lies, or soon will. The user may change or free that memory at any time.
  struct Address {
    Digest digest;
    std::span<const std::byte> bytes;
    // What has been fetched for it and may not have been written yet, if anything.
    std::optional<EncodedBlock> pending;
  };

  // Its function is served from the first call on.
  std::uint64_t id(const Service& service);
  // The result is empty if that relay lacks the parcel. `blocks` is empty unless they would do whole.
  static Future<PackedParcel> ask(const Service& service, Holder holder, Digest parcel,
                                  const std::vector<Digest>& blocks);

  // Returns whether there are any.
  bool set_addresses(std::vector<Address> addresses);
  // It stands in for the addresses if there are none.
  DeviceSeed& device_seed() noexcept { return device_seed_; }
  void drop_pending();
  void keep(Digest id, const Parcel& parcel);
  // Drops the oldest parcels.
  void keep_at_most(std::size_t bytes);
  // Those that can be read from the addresses.
  void drop_whole_blocks();

 private:
  Parcel find(Digest id, const std::vector<Digest>& blocks);
  // Under the lock.
  Buffer take_scratch(std::size_t size);

  DeviceSeed device_seed_;
  std::mutex mutex_;
  std::uint64_t id_ = 0;
  std::map<Digest, Parcel> parcels_;
  std::deque<Digest> oldest_first_;
  std::size_t bytes_ = 0;
  std::vector<Address> addresses_;
  // By digest, once one is looked for.
  bool are_sorted_ = false;
  // Each is free while nothing else holds it.
  std::array<Buffer, 2> scratch_;
};

}  // namespace tensorcall::training
