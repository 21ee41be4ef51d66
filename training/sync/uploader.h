// Sends a peer's updates to the publisher, as changes against the version that it has pulled. Thread-safe.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "training/sync/replica.h"

namespace tensorcall::training {

class Uploader {
 public:
  Uploader(Service service, const SyncOptions& options, int publisher, Replica& replica)
      : service_(std::move(service)), options_(options), publisher_(publisher), replica_(replica) {}

  bool push(const Version& trained, double weight);

 private:
  // What top-k has left out of a tensor so far.
  struct Rest {
    Form form;
    std::vector<float> values;
  };
  // By the tensors' indices.
  using Unsent = std::map<std::size_t, Rest>;

  Changes encode(const Listing& base, const OwnCopy* copy, const TensorDict& model, Unsent& unsent) const;
  bool upload(Stamp base, const Changes& changes, double weight) const;

  const Service service_;
  const SyncOptions options_;
  const int publisher_;
  Replica& replica_;

  // Held through a push with top-k, since each goes on from what the last has left.
  CallMutex feedback_;
  Unsent unsent_;
};

}  // namespace tensorcall::training
