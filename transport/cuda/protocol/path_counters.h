// The paths that CUDA tensors took to and from one peer, over all connections to it. Thread-safe.
#pragma once

#include <mutex>
#include <string>

#include <tensorcall/stats.h>

namespace tensorcall::transport::cuda {

class PathCounters {
 public:
  void count_sent(CudaPath path) { count(sent_, path); }
  void count_received(CudaPath path) { count(received_, path); }

  void refuse_ipc(std::string reason) {
    const std::lock_guard lock(mutex_);
    refusal_ = std::move(reason);
  }

  void add_to(PeerStats& stats) const {
    const std::lock_guard lock(mutex_);
    stats.sent.cuda_tensors_by_path = sent_;
    stats.received.cuda_tensors_by_path = received_;
    if (!refusal_.empty()) stats.refusals["cuda_ipc"] = refusal_;
  }

 private:
  using Counts = decltype(PeerStats::Direction::cuda_tensors_by_path);

  void count(Counts& counts, CudaPath path) {
    const std::lock_guard lock(mutex_);
    ++counts.at(static_cast<std::size_t>(path));
  }

  mutable std::mutex mutex_;
  Counts sent_{};
  Counts received_{};
  std::string refusal_;
};

}  // namespace tensorcall::transport::cuda
