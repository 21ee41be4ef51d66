// A point in the work of some streams, and the memory that must last until they have passed it. Nothing here
// waits for a GPU. Calls must not overlap.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

class Fence {
 public:
  Fence();
  Fence(Fence&&) noexcept = default;
  Fence& operator=(Fence&&) = delete;
  // Records if that was not done. What it keeps goes now, or later on the watcher's thread.
  ~Fence();

  // Before `record`.
  void cover(Gpu& gpu, Stream stream);
  void keep(std::shared_ptr<const void> memory) { kept_.push_back(std::move(memory)); }

  // Puts the point behind the work that is on the streams now.
  void record();

  // These follow `record`.

  // Throws DeviceError if the work has failed.
  bool has_passed() const;
  // Returns true if the work has ended, well or not. Otherwise `wake` is called once it has.
  bool ended_or_wake(const std::function<void()>& wake);
  // Later work on `stream` comes after the point on that GPU, if there is one.
  void precede(Gpu& gpu, Stream stream) const;

 private:
  class Points;

  // Shared with the watcher.
  std::shared_ptr<Points> points_;
  std::vector<std::shared_ptr<const void>> kept_;
  bool is_watched_ = false;
  core::Lineage lineage_;
};

}  // namespace tensorcall::transport::cuda
