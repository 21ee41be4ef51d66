// A version that is read from the user's own tensors, which stay unchanged until it is closed. A receiver on
// this machine has them copied into a window that both sides map, and copies them out of that. Thread-safe.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <shared_mutex>
#include <vector>

#include "training/service.h"
#include "training/sync/snapshot_builder.h"
#include "training/sync/window.h"

namespace tensorcall::training {

class LiveVersion {
 public:
  // It waits for the work that this thread has queued on the tensors' devices.
  LiveVersion(Service service, Stamp stamp, TensorDict model, std::function<bool()> is_unchanged);

  Stamp stamp() const noexcept { return stamp_; }

  // These two return nothing once it is closed, and the second also if the device fails, as for lack of room.
  std::optional<LiveLayout> add_reader(int rank);
  std::optional<Tensor> fill(std::uint64_t reader, std::size_t slot, std::size_t capacity,
                             const std::vector<Piece>& pieces);
  void remove_reader(std::uint64_t reader);
  void remove_readers_on(int rank);

  // Returns the metadata. It must not overlap with `close`.
  Value copy_to(SnapshotBuilder& builder) const;
  // Throws UsageError if the tensors are seen to have changed.
  void require_unchanged() const;
  // If nobody is reading it, this lets nobody begin, and returns true.
  bool seal_if_unread();
  // It waits for the windows that are being filled. After that, nothing reads or holds the tensors.
  void close();

 private:
  struct Reader {
    int rank = 0;
    std::array<std::optional<Tensor>, kWindows> windows;
  };

  std::optional<Tensor> window_of(std::uint64_t reader, std::size_t slot, std::size_t capacity,
                                  Device device);

  const Service service_;
  const Stamp stamp_;
  const std::function<bool()> is_unchanged_;
  LiveLayout described_;

  // Shared while the tensors are read.
  std::shared_mutex reading_;
  std::optional<TensorDict> model_;

  std::mutex mutex_;
  std::map<std::uint64_t, Reader> readers_;
  std::uint64_t last_reader_ = 0;
  bool is_sealed_ = false;
};

}  // namespace tensorcall::training
