// The references that one agent holds to the values of others, and what their owners have yet to hear of
// that. Not thread-safe, and it runs nothing: what follows from a change is left in `effects`.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "rpc/references/holder_updates.h"

namespace tensorcall::rpc {

// Stands for a message that brought references. Its sender holds them until the last copy has gone.
using Acknowledgement = std::shared_ptr<const void>;

// What became of a batch of claims.
enum class Delivery : std::uint8_t {
  done,
  // It may have been applied, or may yet be.
  failed,
  // The owner is leaving or has been replaced, and will take no more.
  pointless,
};

class HolderTable {
 public:
  struct Effects {
    // The owners for which to call `next_batch`.
    std::vector<std::uint64_t> due;
    std::vector<Acknowledgement> acks;
  };

  struct Batch {
    int owner_rank;
    Claims claims;
  };

  // `max_failures` is how many batches in a row may fail before senders stop waiting for them.
  HolderTable(std::uint64_t self, int max_failures) noexcept : self_(self), max_failures_(max_failures) {}

  // The acknowledgement is kept until the owner knows of the hold. A creator has none, and holds its id
  // without a word.
  void retain(const ReferenceId& id, int owner_rank, const Acknowledgement& ack);
  void release(const ReferenceId& id);
  // For an id that is retained.
  void report(const ReferenceId& id, std::shared_ptr<const Failure> failure);

  // An owner has one batch under way at a time.
  std::optional<Batch> next_batch(std::uint64_t owner);
  void on_batch_end(std::uint64_t owner, Delivery delivery);
  // Tries again where a batch has failed.
  void tick(const std::function<Presence(std::uint64_t)>& presence_of);
  void clear();

  // Owners of which something is held, or that have yet to hear something.
  std::size_t size() const noexcept { return accounts_.size(); }

  Effects effects;

 private:
  struct Account {
    int rank = 0;
    std::map<ReferenceId, int> handles;
    std::map<ReferenceId, Claim> unsent;
    std::map<ReferenceId, Claim> under_way;
    // Those that wait for claims of either kind, and those that wait only for the batch.
    std::vector<Acknowledgement> acks;
    std::vector<Acknowledgement> acks_under_way;
    bool is_due = false;
    int failures = 0;
    // It shrinks with each failure, since that may be from the owner's limit on a message.
    std::size_t batch_size = Claims::kMost;
  };

  void make_due(std::uint64_t owner, Account& account);
  void give_back(std::vector<Acknowledgement>& acks);

  const std::uint64_t self_;
  const int max_failures_;
  std::map<std::uint64_t, Account> accounts_;
  std::uint64_t sequence_ = 0;
};

}  // namespace tensorcall::rpc
