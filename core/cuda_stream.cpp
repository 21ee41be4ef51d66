#include <utility>

#include <tensorcall/cuda_stream.h>

namespace tensorcall {
namespace {

thread_local const CudaStreamScope* innermost = nullptr;

}  // namespace

CudaStreamScope::CudaStreamScope(int index, void* stream) noexcept
    : outer_(std::exchange(innermost, this)), index_(index), stream_(stream) {}

CudaStreamScope::~CudaStreamScope() { innermost = outer_; }

void* CudaStreamScope::current(int index) noexcept {
  const CudaStreamScope* scope = innermost;
  while (scope != nullptr && scope->index_ != index) scope = scope->outer_;
  return scope != nullptr ? scope->stream_ : nullptr;
}

}  // namespace tensorcall
