// Makes a publisher's next version from its last one and the user's tensors. One thread at a time.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "training/sync/compression.h"
#include "training/sync/snapshot.h"
#include "training/sync/weights.h"

namespace tensorcall::training {

// What outlives a version.
struct History {
  // The changes that one version brought.
  struct Step {
    std::vector<std::shared_ptr<const Change>> changes;
    std::size_t bytes = 0;
  };

  std::shared_ptr<ChunkMemory> memory = std::make_shared<ChunkMemory>();
  std::deque<Step> steps;
  std::size_t bytes = 0;
};

class SnapshotBuilder {
 public:
  // Keeping `before` whole costs a copy of each chunk that has changed all over. Past `kept` bytes, this
  // calls `withdraw`, which should drop it, so that its memory can be used again unless a receiver still
  // reads it.
  SnapshotBuilder(std::shared_ptr<const Snapshot> before, Stamp stamp, History& history,
                  Compression compression, std::size_t kept, std::function<void()> withdraw);

  // These throw UsageError and std::bad_alloc.
  void add(const TensorDict& bucket);
  std::shared_ptr<const Snapshot> finish(Value metadata) &&;

 private:
  struct Job {
    Place place;
    // Null for a tensor that is new.
    const std::shared_ptr<Chunk>* old;
    std::size_t slot;
  };

  std::optional<std::size_t> find_origin(const Form& form, std::size_t index);
  std::vector<Job> lay_out(const TensorDict& bucket);
  void take(const Job& job, DType dtype, std::span<const std::byte> now, SparseEncoder& encoder);
  void patch(const Job& job, Buffer base, Bytes delta);
  void replace(const Job& job, DType dtype, Buffer base, std::span<const std::byte> now);
  Bytes packed(const Bytes& delta);
  std::shared_ptr<const Change> remember(const Chunk& old, EncodedBlock delta);

  const std::shared_ptr<const Snapshot> before_;
  const std::shared_ptr<Snapshot> next_ = std::make_shared<Snapshot>();
  // Filled once a tensor is not where it was.
  std::unordered_map<std::string_view, std::size_t> old_indices_;

  // Chunks are taken on several threads, so this guards the rest.
  std::mutex mutex_;
  History& history_;
  Compression compression_;
  const std::size_t kept_;
  std::function<void()> withdraw_;
  std::size_t replaced_bytes_ = 0;
  // Where the next deltas go.
  Buffer room_;
};

}  // namespace tensorcall::training
