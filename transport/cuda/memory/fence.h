// A point in the work of some streams, and the memory that must last until they have passed it. Only `wait`
// waits for a GPU. Only the const calls may overlap.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/device/device_parts.h"
#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

class Fence {
 public:
  Fence();
  Fence(Fence&&) noexcept = default;
  Fence& operator=(Fence&&) = delete;
  // Records if that was not done. What it keeps goes now, or later on the watcher's thread.
  ~Fence();

  // Before `record`. A stream that may be destroyed before the fence is comes with its lifetime.
  void cover(Gpu& gpu, Stream stream, std::shared_ptr<core::StreamLifetime> lifetime = nullptr);
  void keep(std::shared_ptr<const void> memory) { kept_.push_back(std::move(memory)); }

  // Puts the point behind the work that is on the streams now.
  void record();

  // These follow `record`.

  // These two throw DeviceError if the work has failed.
  bool has_passed() const;
  void wait() const;
  // Returns true if the work has ended, well or not. Otherwise `wake` is called once it has. Each waiter
  // has its own `is_watched`, which starts as false and keeps it from being woken twice.
  bool ended_or_wake(const std::function<void()>& wake, bool& is_watched) const;
  // Later work on `stream` comes after the point on that GPU, if there is one.
  void precede(Gpu& gpu, Stream stream) const;

 private:
  class Points;

  // Shared with the watcher.
  std::shared_ptr<Points> points_;
  std::vector<std::shared_ptr<const void>> kept_;
  core::Lineage lineage_;
};

}  // namespace tensorcall::transport::cuda
