// The library's one kernel, which makes many copies in one launch. The driver takes 3 µs for each copy that
// it is asked for, in a batch too, and a GPU moves 4 MiB in that time. Thread-safe.
#pragma once

#include <mutex>
#include <span>

#include "transport/cuda/driver/api.h"
#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

// One for each context, which must be current.
class CopyKernel {
 public:
  // The first call has the driver compile it, which takes some 30 ms and may wait for the GPU. Returns false
  // if the driver cannot.
  bool load();
  // After `load` has returned true.
  void launch(std::span<const core::DeviceCopy> copies, CUstream stream) const;

 private:
  std::once_flag loaded_;
  CUfunction function_ = nullptr;
};

}  // namespace tensorcall::transport::cuda
