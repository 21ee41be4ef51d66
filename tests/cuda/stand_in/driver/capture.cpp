#include "capture.h"

#include <map>
#include <thread>
#include <utility>
#include <variant>

#include "handles.h"

namespace stand_in {
namespace {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool valid = true;
};

using Captures = std::map<const Stream*, Capture>;
using Graphs = Handles<CUgraph, std::monostate>;

thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

template <class Predicate>
void refuse_if_any(Predicate conflicts, CUresult code, const char* reason) {
  bool found = false;
  for (auto& [stream, capture] : immortal<Captures>()) {
    if (!conflicts(*stream, capture)) continue;
    capture.valid = false;
    found = true;
  }
  require(!found, code, reason);
}

bool implicitly_follows(const Stream& stream, const Stream& other) {
  return stream.kind == Stream::Kind::legacy && other.kind == Stream::Kind::blocking &&
         &stream.context == &other.context;
}

void refuse_if_implicit(const Stream& stream) {
  refuse_if_any([&](const Stream& other, const Capture&) { return implicitly_follows(stream, other); },
                CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                "the legacy stream is used while a blocking one captures");
}

}  // namespace

bool is_capturing(const Stream& stream) { return immortal<Captures>().contains(&stream); }

void invalidate_capture(const Stream& stream) {
  if (is_capturing(stream)) immortal<Captures>().at(&stream).valid = false;
}

bool captures_work(const Stream& stream) {
  refuse_if_implicit(stream);
  if (!is_capturing(stream)) return false;
  require(immortal<Captures>().at(&stream).valid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
  return true;
}

void refuse_if_capturing(const Stream& stream) {
  refuse_if_implicit(stream);
  invalidate_capture(stream);
  require(!is_capturing(stream), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "the stream is capturing");
}

void refuse_if_capturing(const Context& context) {
  refuse_if_any([&](const Stream& stream, const Capture&) { return &stream.context == &context; },
                CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "a stream of the context is capturing");
}

void refuse_if_unsafe() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  const auto forbids = [](const Stream&, const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  };
  refuse_if_any(forbids, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                "the thread's capture mode forbids the call during a capture");
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return enter([&] { std::swap(*mode, thread_mode); });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return enter([&] {
    const auto stream = stream_of(handle);
    require(stream->kind != Stream::Kind::legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the legacy stream cannot capture");
    require(!is_capturing(*stream), CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    immortal<Captures>().emplace(stream.get(), Capture{mode, std::this_thread::get_id()});
  });
}

CUresult cuStreamEndCapture(CUstream hstream, CUgraph* graph) {
  return enter([&] {
    *graph = nullptr;
    const auto ended = immortal<Captures>().extract(stream_of(hstream).get());
    require(!ended.empty(), CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    const Capture& capture = ended.mapped();
    require(capture.mode == CU_STREAM_CAPTURE_MODE_RELAXED || capture.thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    require(capture.valid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    *graph = immortal<Graphs>().add({});
  });
}

CUresult cuStreamIsCapturing(CUstream hstream, CUstreamCaptureStatus* status) {
  return enter([&] {
    const auto stream = stream_of(hstream);
    *status = CU_STREAM_CAPTURE_STATUS_NONE;
    for (const auto& [other, capture] : immortal<Captures>()) {
      require(!implicitly_follows(*stream, *other), CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
      if (other != stream.get()) continue;
      *status = capture.valid ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    }
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return enter([&] { immortal<Graphs>().remove(graph); });
}

}  // extern "C"
}  // namespace stand_in
