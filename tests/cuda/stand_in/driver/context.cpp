#include "context.h"

#include <array>
#include <vector>

#include "capture.h"
#include "counts.h"
#include "machine.h"
#include "stream.h"

namespace stand_in {
namespace {

using Contexts = std::array<Context, kGpus>;

// It has no destructor, so that the destructors of other thread-local objects can still call the driver.
struct Stack {
  std::array<Context*, 32> contexts;
  std::size_t depth;
};
thread_local Stack stack;

CUcontext handle_of(Context& context) { return reinterpret_cast<CUcontext>(&context); }

void push(CUcontext handle) {
  require(handle != nullptr, CUDA_ERROR_INVALID_VALUE, "the context is null");
  insist(stack.depth < stack.contexts.size(), "contexts are pushed and never popped");
  for (Context& context : immortal<Contexts>()) {
    if (handle_of(context) != handle) continue;
    stack.contexts[stack.depth++] = &context;
    return;
  }
  insist(false, "the handle is not a context");
}

}  // namespace

Context& current_context() {
  require(stack.depth > 0, CUDA_ERROR_INVALID_CONTEXT, "the thread has no current context");
  return *stack.contexts[stack.depth - 1];
}

void synchronize(Context& context) {
  ++counts.device_syncs;
  std::vector<Point> ends;
  for (const auto& stream : context.busy) ends.push_back(stream->end());
  for (const Point& end : ends) end.wait();
}

extern "C" {

CUresult cuDevicePrimaryCtxRetain(CUcontext* ctx, CUdevice device) {
  return enter([&] {
    Context& context = immortal<Contexts>()[gpu_of(device)];
    if (!context.legacy) {
      context.device = device;
      context.gpu = gpu_of(device);
      context.legacy = std::make_shared<Stream>(context, Stream::Kind::legacy);
      ++counts.contexts;
    }
    *ctx = handle_of(context);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return enter([&] {
    *active = immortal<Contexts>()[gpu_of(device)].legacy != nullptr;
    *flags = 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return enter([&] { push(handle); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return enter([&] {
    Context& context = current_context();
    if (handle) *handle = handle_of(context);
    --stack.depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext ctx) {
  return enter([&] {
    if (stack.depth > 0) --stack.depth;
    if (ctx) push(ctx);
  });
}

CUresult cuCtxGetCurrent(CUcontext* ctx) {
  return enter([&] { *ctx = stack.depth > 0 ? handle_of(current_context()) : nullptr; });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return enter([&] { *device = current_context().device; });
}

CUresult cuCtxSynchronize() {
  return enter([&] {
    refuse_if_capturing(current_context());
    refuse_if_unsafe();
    synchronize(current_context());
  });
}

}  // extern "C"
}  // namespace stand_in
