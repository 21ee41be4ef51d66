// Reads blocks for newcomers from a model on a device. Reading device memory that is gone ruins the process's
// context, so this holds on to the model, and reads it only while the user allows that. Thread-safe.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "training/sync/parcel.h"
#include "training/sync/weights.h"

namespace tensorcall::training {

class DeviceSeed {
 public:
  struct Address {
    Place place;
    // What has been fetched for it and may not have been written yet, if anything.
    std::optional<EncodedBlock> pending;
  };
  using Addresses = std::map<Digest, Address>;

  // Forbidding it waits for a read that is under way, and lets go of the model.
  void allow(bool is_allowed);
  bool is_allowed();

  // From now on, nothing else may use the model's accelerator. Returns whether this has taken the model.
  bool offer(const TensorDict& model, Addresses addresses);
  void drop_pending();

  // Empty unless it has them all.
  Parcel read(const std::vector<Digest>& blocks);

 private:
  // Held through a read, since an accelerator has one window.
  std::mutex reading_;

  // A thread that holds Python's GIL may wait for this. A read needs the GIL, so it does not hold this.
  std::mutex mutex_;
  bool is_allowed_ = false;
  std::shared_ptr<const TensorDict> model_;
  Addresses addresses_;
};

// Completes a block with what is pending for it. Nothing unless it then has that digest.
std::optional<Bytes> if_it_matches(Buffer block, const std::optional<EncodedBlock>& pending, Digest digest);

}  // namespace tensorcall::training
