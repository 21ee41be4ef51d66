#include "stream.h"

#include <pthread.h>

#include <map>
#include <thread>
#include <utility>

#include "../stand_in.h"
#include "capture.h"
#include "counts.h"
#include "handles.h"
#include "machine.h"

namespace stand_in {
namespace {

using Streams = Handles<CUstream, std::shared_ptr<Stream>>;
using PerThreadStreams = std::map<std::pair<std::uint64_t, int>, std::shared_ptr<Stream>>;

constexpr std::chrono::milliseconds kThreadLingers{250};

// With equal delays, work would run in the order of the calls even across streams, and hide a missing wait.
std::chrono::microseconds next_delay() {
  return machine().delay + std::chrono::microseconds(random_below(machine().delay.count() / 2 + 1));
}

std::shared_ptr<Stream> per_thread_stream(Context& context) {
  // Not the thread's id, which a later thread may get too.
  static std::uint64_t threads = 0;
  thread_local const std::uint64_t thread = ++threads;
  auto& stream = immortal<PerThreadStreams>()[{thread, context.gpu}];
  if (!stream) stream = std::make_shared<Stream>(context, Stream::Kind::blocking);
  return stream;
}

}  // namespace

bool Point::reached() const { return !stream || stream->done_ >= position; }

void Point::wait() const {
  while (!reached()) stream->progress_.wait(driver_lock());
}

std::vector<Point> Stream::predecessors() {
  std::vector<Point> points{end()};
  if (kind == Kind::blocking) points.push_back(context.legacy->end());
  if (kind == Kind::legacy) {
    for (const auto& other : context.busy) {
      if (other->kind == Kind::blocking) points.push_back(other->end());
    }
  }
  return points;
}

Point Stream::queue(Work work) {
  if (captures_work(*this)) return {};
  for (Point& point : predecessors()) work.after.push_back(std::move(point));
  work.due = std::chrono::steady_clock::now() + next_delay();
  waiting_.push_back(std::move(work));
  ++queued_;
  context.busy.insert(shared_from_this());
  if (!std::exchange(has_thread_, true)) std::thread(&Stream::serve, shared_from_this()).detach();
  arrival_.notify_one();
  return end();
}

void Stream::synchronize() {
  refuse_if_capturing(*this);
  refuse_if_unsafe();
  ++counts.stream_syncs;
  for (const Point& point : predecessors()) point.wait();
}

void Stream::serve() {
  ::pthread_setname_np(::pthread_self(), "stand-in-stream");
  std::unique_lock lock(driver_lock());
  while (arrival_.wait_for(lock, kThreadLingers, [&] { return !waiting_.empty(); })) {
    const Work& work = waiting_.front();
    for (const Point& point : work.after) point.wait();
    lock.unlock();
    std::this_thread::sleep_until(work.due);
    if (work.run) work.run();
    lock.lock();
    waiting_.pop_front();
    if (++done_ == queued_) context.busy.erase(shared_from_this());
    progress_.notify_all();
  }
  has_thread_ = false;
}

std::shared_ptr<Stream> stream_of(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return current_context().legacy;
  if (handle == CU_STREAM_PER_THREAD) return per_thread_stream(current_context());
  return immortal<Streams>()[handle];
}

extern "C" {

CUresult cuStreamCreate(CUstream* hstream, unsigned flags) {
  return enter([&] {
    require(flags <= CU_STREAM_NON_BLOCKING, CUDA_ERROR_INVALID_VALUE, "unknown flags");
    const auto kind = flags == CU_STREAM_NON_BLOCKING ? Stream::Kind::non_blocking : Stream::Kind::blocking;
    *hstream = immortal<Streams>().add(std::make_shared<Stream>(current_context(), kind));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return enter([&] {
    refuse_if_capturing(*immortal<Streams>()[handle]);
    immortal<Streams>().remove(handle);
  });
}

CUresult cuStreamSynchronize(CUstream hstream) {
  return enter([&] { stream_of(hstream)->synchronize(); });
}

CUresult cuStreamQuery(CUstream hstream) {
  bool done = true;
  const CUresult result = enter([&] {
    const auto stream = stream_of(hstream);
    refuse_if_capturing(*stream);
    refuse_if_unsafe();
    done = stream->end().reached();
  });
  return done ? result : CUDA_ERROR_NOT_READY;
}

CUresult cuLaunchHostFunc(CUstream hstream, CUhostFn fn, void* data) {
  return enter([&] {
    current_context();
    const auto stream = stream_of(hstream);
    stream->queue({.run = [&turn = stream->context.host_function_turn, fn, data] {
      const std::lock_guard lock(turn);
      run_host_function(fn, data);
    }});
  });
}

CUresult stand_in_cuda_spin(CUstream stream, std::uint64_t nanoseconds) {
  return enter([&] {
    stream_of(stream)->queue(
        {.run = [=] { std::this_thread::sleep_for(std::chrono::nanoseconds(nanoseconds)); }});
  });
}

}  // extern "C"
}  // namespace stand_in
