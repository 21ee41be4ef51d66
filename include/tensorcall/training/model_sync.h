// Keeps peers' copies of a model up to date, and averages their updates in rounds. Only what has changed
// travels. Any thread may use it. See docs/federated.md.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/agent.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/training/average.h>
#include <tensorcall/training/tensor_dict.h>

namespace tensorcall::training {

// How an update's difference from the model is rounded.
enum class Lossy : std::uint8_t {
  none,
  bfloat16,
  int8,
  // Only the largest differences travel. The sender adds the rest to its next update.
  top_k,
};

// Each rank's options apply to what it sends, so they may differ.
struct SyncOptions {
  // The rank that publishes.
  int server = 0;
  // Sends a changed tensor as a compressed difference, with no loss, where that is smaller.
  bool compress = false;
  Lossy lossy = Lossy::none;
  // The share of each tensor's elements that Lossy::top_k sends.
  double top_k = 0.05;
  Integers integers = Integers::max;
};

struct Version {
  std::uint64_t number = 0;
  TensorDict model;
};

struct RoundResult {
  // The weighted mean of the updates.
  TensorDict model;
  int updates = 0;
  double weight = 0;
  // A rank for each update that was expected and did not come.
  std::vector<int> missing;
};

class TENSORCALL_API ModelSync {
 public:
  // Make it on the server and on each peer, before or after `join`. It must not be used after its agent is
  // gone.
  ModelSync(ProcessGroupAgent& agent, const std::string& name, const SyncOptions& options = {});
  ModelSync(ModelSync&&) noexcept;
  ModelSync& operator=(ModelSync&&) noexcept;
  ~ModelSync();

  // On the server.

  // Copies what has changed, and opens a round in place of any that is open. Returns the version's number.
  std::uint64_t publish(const TensorDict& model);
  // Closes the round once each rank has pushed as often as it is listed or has left the group, or after
  // `timeout`. With fewer than `minimum` updates it throws TimeoutError or PeerLostError, and leaves it open.
  RoundResult collect(const std::vector<int>& ranks, Duration timeout = std::chrono::seconds(60),
                      int minimum = 1);

  // On any rank.

  // Returns a copy of the latest version. If that is not later than `after`, it waits, for the agent's
  // timeout.
  Version pull(std::uint64_t after = 0);
  // Sends what has become of that version, to be averaged with `weight`. Returns false if its round is over.
  bool push(const Version& trained, double weight = 1.0);
  // Whether, as of the last pull, an earlier round had ended without an update that it expected from this
  // rank.
  bool has_missed_a_round() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace tensorcall::training
