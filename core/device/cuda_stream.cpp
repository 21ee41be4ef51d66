#include <utility>

#include <tensorcall/cuda_stream.h>

#include "core/device/device_parts.h"

namespace tensorcall {
namespace {

thread_local const CudaStreamScope* innermost = nullptr;

}  // namespace

CudaStreamScope::CudaStreamScope(int index, void* stream) noexcept
    : outer_(std::exchange(innermost, this)), index_(index), stream_(stream) {}

CudaStreamScope::~CudaStreamScope() {
  if (lifetime_) lifetime_->end();
  innermost = outer_;
}

void* CudaStreamScope::current(int index) noexcept {
  const CudaStreamScope* scope = innermost;
  while (scope != nullptr && scope->index_ != index) scope = scope->outer_;
  return scope != nullptr ? scope->stream_ : nullptr;
}

std::shared_ptr<core::StreamLifetime> core::StreamLifetime::of(int index, void* stream) {
  const CudaStreamScope* outermost = nullptr;
  for (const CudaStreamScope* scope = innermost; scope != nullptr; scope = scope->outer_) {
    if (scope->index_ == index && scope->stream_ == stream) outermost = scope;
  }
  if (outermost == nullptr || stream == nullptr) return nullptr;
  if (!outermost->lifetime_) outermost->lifetime_ = std::make_shared<StreamLifetime>();
  return outermost->lifetime_;
}

}  // namespace tensorcall
