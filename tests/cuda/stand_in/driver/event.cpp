// An event is the point in a stream at which it was last recorded.
#include <chrono>
#include <memory>

#include "capture.h"
#include "counts.h"
#include "handles.h"
#include "machine.h"
#include "stream.h"

namespace stand_in {
namespace {

using Time = std::chrono::steady_clock::time_point;

struct Event {
  Context* context;
  bool timed;
  Point point;
  std::shared_ptr<Time> time;           // Of the last record, if it is timed.
  std::shared_ptr<Stream> captured_by;  // Set if the last record went into a graph.
};

using Events = Handles<CUevent, Event>;

// For the calls with which the host looks at an event.
Point point_for_host(CUevent handle) {
  const Event& event = immortal<Events>()[handle];
  if (event.captured_by) invalidate_capture(*event.captured_by);
  require(!event.captured_by, CUDA_ERROR_CAPTURED_EVENT, "the event was recorded during a capture");
  refuse_if_unsafe();
  return event.point;
}

}  // namespace

extern "C" {

CUresult cuEventCreate(CUevent* hevent, unsigned flags) {
  return enter([&] {
    require((flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING)) == 0, CUDA_ERROR_INVALID_VALUE,
            "the stand-in does not know these flags");
    *hevent = immortal<Events>().add({&current_context(), (flags & CU_EVENT_DISABLE_TIMING) == 0});
    ++counts.events;
  });
}

CUresult cuEventDestroy(CUevent handle) {
  return enter([&] {
    immortal<Events>().remove(handle);
    --counts.events;
  });
}

CUresult cuEventRecord(CUevent hevent, CUstream hstream) {
  return enter([&] {
    current_context();
    Event& event = immortal<Events>()[hevent];
    const auto stream = stream_of(hstream);
    require(event.context == &stream->context, CUDA_ERROR_INVALID_HANDLE,
            "the event and the stream belong to different contexts");
    const auto time = event.timed ? std::make_shared<Time>() : nullptr;
    event.point = stream->queue({.run = [time] {
      if (time) *time = std::chrono::steady_clock::now();
    }});
    event.time = time;
    event.captured_by = is_capturing(*stream) ? stream : nullptr;
  });
}

CUresult cuEventQuery(CUevent hevent) {
  bool done = true;
  const CUresult result =
      enter([&] { done = point_for_host(hevent).reached() || machine().ignores_event_queries; });
  return done ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent hevent) {
  return enter([&] {
    ++counts.stream_syncs;
    point_for_host(hevent).wait();
  });
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  return enter([&] {
    const auto from = immortal<Events>()[start].time;
    const auto to = immortal<Events>()[end].time;
    require(from && to, CUDA_ERROR_INVALID_HANDLE, "an event is not timed, or was never recorded");
    require(point_for_host(start).reached() && point_for_host(end).reached(), CUDA_ERROR_NOT_READY);
    *milliseconds = std::chrono::duration<float, std::milli>(*to - *from).count();
  });
}

CUresult cuStreamWaitEvent(CUstream hstream, CUevent hevent, unsigned flags) {
  return enter([&] {
    current_context();
    require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the stand-in does not know these flags");
    const Event& event = immortal<Events>()[hevent];
    const auto stream = stream_of(hstream);
    require(!event.captured_by || event.captured_by == stream, CUDA_ERROR_NOT_SUPPORTED,
            "this would draw the stream into another's capture, which the stand-in does not model");
    if (is_capturing(*stream) && event.point.stream) {
      invalidate_capture(*stream);
      throw Refusal{CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "a capturing stream waits for uncaptured work"};
    }
    if (!machine().ignores_event_waits) stream->queue({.after = {event.point}});
  });
}

}  // extern "C"
}  // namespace stand_in
