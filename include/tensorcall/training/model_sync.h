// Keeps peers' copies of a model up to date, and averages their updates in rounds. Only what has changed
// travels. Any thread may use it. See docs/weight-sync.md and docs/federated.md.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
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
  // Sends what has changed all over as a compressed difference, with no loss, however fast the link is.
  bool compress = false;
  Lossy lossy = Lossy::none;
  // The share of each tensor's elements that Lossy::top_k sends.
  double top_k = 0.05;
  Integers integers = Integers::max;
  // In place of `server`, the ranks that each publish part of the model. All ranks list them in one order.
  std::vector<int> servers;
};

struct PullOptions {
  // A pull gets the latest version, and waits if that is not later than this one.
  std::uint64_t after = 0;
  // For that wait, and for each silence in the transfer. Unset means the agent's call_timeout.
  std::optional<Duration> timeout;
  // Whether the model that is pulled into must have all of the published tensors, and no others.
  bool strict = true;
};

struct LiveOptions {
  // The version's number, as for `publish`.
  std::uint64_t number = 0;
  // Whether it is copied as it ends, for later pulls. Otherwise those wait for the next version.
  bool keep = true;
  // If set, any thread asks it after reading the tensors, and fails with UsageError if it returns false.
  std::function<bool()> is_unchanged;
};

// A block of a tensor.
struct Region {
  // The index of its first element in the whole tensor.
  Shape offset;
  Shape shape;
};

// Gets a tensor's name and full shape. Returns the part of it to fetch, or nothing to leave it out.
using ChooseRegion = std::function<std::optional<Region>(const std::string&, const Shape&)>;

// A published model, and its number.
struct Version {
  std::uint64_t number = 0;
  TensorDict model;
};

// The outcome of a round, as `ModelSync::collect` returns it.
struct RoundResult {
  // The weighted mean of the updates.
  TensorDict model;
  int updates = 0;
  double weight = 0;
  // A rank for each update that was expected and did not come.
  std::vector<int> missing;
};

// The changes that `ModelSync::prefetch` has fetched, ready for `ModelSync::apply`.
class TENSORCALL_API Prefetched {
 public:
  Prefetched(Prefetched&&) noexcept;
  Prefetched& operator=(Prefetched&&) noexcept;
  ~Prefetched();

  std::uint64_t number() const noexcept { return number_; }
  // The number of bytes that were fetched, and are held here.
  std::uint64_t bytes() const noexcept { return bytes_; }

 private:
  friend class ModelSync;
  struct State;

  explicit Prefetched(std::unique_ptr<State> state);

  std::uint64_t number_;
  std::uint64_t bytes_;
  std::unique_ptr<State> state_;
};

// One version, in new tensors that come a few at a time. It must not outlive its ModelSync.
class TENSORCALL_API Buckets {
 public:
  Buckets(Buckets&&) noexcept;
  Buckets& operator=(Buckets&&) noexcept;
  ~Buckets();

  std::uint64_t number() const noexcept;
  bool is_at_end() const noexcept;
  // Returns the next few tensors, or nothing at the end.
  std::optional<TensorDict> next();

 private:
  friend class ModelSync;
  struct State;

  explicit Buckets(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

class TENSORCALL_API ModelSync {
 public:
  // Make it on the server and on each peer, before or after `join`. It must not be used after its agent is
  // gone.
  ModelSync(ProcessGroupAgent& agent, const std::string& name, const SyncOptions& options = {});
  ModelSync(ModelSync&&) noexcept;
  ModelSync& operator=(ModelSync&&) noexcept;
  ~ModelSync();

  // On the server: publishes a new version, and opens a round in place of any open one. It copies what has
  // changed, and never waits for a receiver. Returns the version's number, which is `number` or, if that is
  // 0, the next. If there are several servers, each must be given the number.
  std::uint64_t publish(const TensorDict& model, std::uint64_t number = 0);
  // The same for a model that `next` returns a part at a time. Each is copied before the next is asked for.
  std::uint64_t publish_buckets(const std::function<std::optional<TensorDict>()>& next,
                                std::uint64_t number = 0);
  // On the server: publishes a version without copying it, and returns its number. Until `end_live`, the
  // tensors must stay unchanged, and a `pull_into` on this machine copies from them. Any other pull makes
  // the server copy them first, as `publish` does.
  std::uint64_t begin_live(const TensorDict& model, LiveOptions options = {});
  // After this, even if it throws, nothing reads those tensors. It never waits for a receiver: if one has not
  // finished, it copies the version for that.
  void end_live();
  // On the server: closes the round once each rank has pushed as often as it is listed or has left the group,
  // or after `timeout`. With fewer than `minimum` updates it throws TimeoutError or PeerLostError, and leaves
  // the round open.
  RoundResult collect(const std::vector<int>& ranks, Duration timeout = std::chrono::seconds(60),
                      int minimum = 1);

  // Returns a copy of the latest version, and keeps another to apply the next one's changes to.
  Version pull(std::uint64_t after = 0, std::optional<Duration> timeout = {});
  // Writes the latest version to the model's own tensors, which may be shards, and returns its number.
  std::uint64_t pull_into(const TensorDict& model, const PullOptions& options = {});
  // These do the same in two steps, of which the first only reads the model. If the model changes in between,
  // the second is a whole pull.
  Prefetched prefetch(const TensorDict& model, const PullOptions& options = {});
  std::uint64_t apply(Prefetched&& version, const TensorDict& model);
  // Returns the latest version a few tensors at a time. Every tensor travels whole, unless `keep` makes it
  // keep a copy of the version, as `pull` does. With `choose`, only the chosen parts travel and are kept.
  Buckets pull_buckets(const PullOptions& options = {}, bool keep = false, const ChooseRegion& choose = {});
  // Says whether newcomers may be served from the device memory of a model that is pulled into from now on.
  // Once this has returned for false, nothing reads or holds that model. Host memory needs no such leave.
  void seed_from_devices(bool is_allowed);
  // Whether a pull has failed after it had begun to write, and none has succeeded since.
  bool is_torn() const noexcept;

  // Sends a trained version to the server, to be averaged with `weight`. Returns false if its round is over.
  bool push(const Version& trained, double weight = 1.0);
  // Whether, as of the last pull, an earlier round had ended without an update that it expected from this
  // rank.
  bool has_missed_a_round() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace tensorcall::training

namespace tensorcall::detail {

// Whether `pull_into` would refuse it for tensors that share memory and are not the same.
TENSORCALL_API bool has_overlaps(const training::TensorDict& model);

}  // namespace tensorcall::detail
