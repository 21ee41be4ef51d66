// Which CUDA stream a thread's tensors are ordered on. docs/cuda.md has the rules.
#pragma once

#include <memory>

#include <tensorcall/detail/export.h>

namespace tensorcall {
namespace core {
class StreamLifetime;
}  // namespace core

// While this lives, `stream` is this thread's current stream on one GPU. Without a scope that is the default
// stream. Scopes nest, so a coroutine must not suspend within one.
//
// A CUDA tensor is sent after the work that is queued on the current stream. One that is received or
// allocated is ready on it, and its memory is reused after the work that is queued there when it is dropped.
// The stream need only outlive the scope: a tensor that is dropped later waits for all of its GPU's work.
class TENSORCALL_API CudaStreamScope {
 public:
  // `stream` is a cudaStream_t or a CUstream of the primary context of cuda:`index`.
  CudaStreamScope(int index, void* stream) noexcept;
  CudaStreamScope(const CudaStreamScope&) = delete;
  CudaStreamScope& operator=(const CudaStreamScope&) = delete;
  ~CudaStreamScope();

  // Returns this thread's current stream on that GPU. Null means the default stream.
  static void* current(int index) noexcept;

 private:
  friend class core::StreamLifetime;

  const CudaStreamScope* const outer_;
  const int index_;
  void* const stream_;
  // Made for the first tensor that needs it.
  mutable std::shared_ptr<core::StreamLifetime> lifetime_;
};

}  // namespace tensorcall
