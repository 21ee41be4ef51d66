#include "core/os/event_loop.h"

#include <pthread.h>
#include <sys/eventfd.h>

#include <array>
#include <future>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>
#include <vector>

#include <uv.h>

#include <tensorcall/error.h>

#include "core/os/system.h"

namespace tensorcall::core {
namespace {

constexpr const char* kStarting = "cannot start the event loop";

// libuv's error codes are negated errno values.
void check_uv(int result) {
  if (result < 0) throw_system_error(kStarting, -result);
}

// A loop takes an epoll set, a pipe and an eventfd, newer ones an io_uring, and a process's first another
// pipe. libuv aborts if it cannot have that last one, so the room for all is tried first.
void require_descriptors() {
  std::array<Descriptor, 7> trial;
  for (Descriptor& each : trial) each = Descriptor(check(::eventfd(0, EFD_CLOEXEC), kStarting));
}

}  // namespace

// libuv needs a handle's memory until its close callback, which therefore frees it.
struct LoopHandle {
  uv_any_handle uv{};
  EventLoop::Callback callback;

  static void fire(void* handle) {
    static_cast<LoopHandle*>(static_cast<uv_handle_t*>(handle)->data)->callback();
  }
  void close() {
    uv_close(&uv.handle, [](uv_handle_t* closed) { delete static_cast<LoopHandle*>(closed->data); });
  }
};

struct EventLoop::State {
  uv_loop_t loop{};
  uv_async_t wakeup{};
  std::thread thread;

  std::mutex mutex;
  std::vector<Callback> posted;
  bool stopping = false;

  // The loop thread's own.
  std::unordered_map<Id, LoopHandle*> handles;
  Id last_id = 0;

  Id keep(std::unique_ptr<LoopHandle> handle) {
    handle->uv.handle.data = handle.get();
    handles.emplace(++last_id, handle.release());
    return last_id;
  }

  void drain() {
    std::unique_lock lock(mutex);
    const std::vector<Callback> batch = std::exchange(posted, {});
    const bool last = stopping;
    lock.unlock();
    for (const Callback& callback : batch) callback();
    if (!last) return;
    for (const auto& [id, handle] : std::exchange(handles, {})) handle->close();
    uv_close(reinterpret_cast<uv_handle_t*>(&wakeup), nullptr);
  }
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {
  require_descriptors();
  check_uv(uv_loop_init(&state_->loop));
  check_uv(uv_async_init(&state_->loop, &state_->wakeup,
                         [](uv_async_t* wakeup) { static_cast<State*>(wakeup->data)->drain(); }));
  state_->wakeup.data = state_.get();
  try {
    state_->thread = std::thread([loop = &state_->loop] {
      ::pthread_setname_np(::pthread_self(), "tc-loop");
      uv_run(loop, UV_RUN_DEFAULT);
    });
  } catch (const std::system_error&) {
    // A loop must run for its handles to close, and only then gives its descriptors back.
    uv_close(reinterpret_cast<uv_handle_t*>(&state_->wakeup), nullptr);
    uv_run(&state_->loop, UV_RUN_DEFAULT);
    uv_loop_close(&state_->loop);
    throw Error(kOutOfThreads);
  }
}

EventLoop::~EventLoop() { stop(); }

void EventLoop::stop() {
  {
    const std::lock_guard lock(state_->mutex);
    if (std::exchange(state_->stopping, true)) return;
    uv_async_send(&state_->wakeup);
  }
  state_->thread.join();
  uv_loop_close(&state_->loop);
}

void EventLoop::post(Callback callback) {
  const std::lock_guard lock(state_->mutex);
  if (state_->stopping) return;
  state_->posted.push_back(std::move(callback));
  uv_async_send(&state_->wakeup);
}

void EventLoop::post_and_wait(const Callback& callback) {
  if (std::this_thread::get_id() == state_->thread.get_id()) return callback();
  // Dropping the promise ends the wait, whether or not the callback ran.
  auto promise = std::make_shared<std::promise<void>>();
  const std::future<void> done = promise->get_future();
  post([&callback, promise = std::move(promise)] { callback(); });
  done.wait();
}

EventLoop::Id EventLoop::after(Duration delay, Callback callback) {
  auto handle = std::make_unique<LoopHandle>();
  handle->callback = [this, id = state_->last_id + 1, callback = std::move(callback)] {
    cancel(id);
    callback();
  };
  uv_timer_init(&state_->loop, &handle->uv.timer);
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(std::max(delay, Duration::zero()));
  uv_timer_start(
      &handle->uv.timer, [](uv_timer_t* timer) { LoopHandle::fire(timer); },
      static_cast<std::uint64_t>(milliseconds.count()), 0);
  return state_->keep(std::move(handle));
}

EventLoop::Id EventLoop::watch(int descriptor, Event event, Callback callback) {
  auto handle = std::make_unique<LoopHandle>();
  handle->callback = std::move(callback);
  if (uv_poll_init(&state_->loop, &handle->uv.poll, descriptor) < 0) return 0;
  uv_poll_start(&handle->uv.poll, event == Event::readable ? UV_READABLE : UV_WRITABLE,
                [](uv_poll_t* poll, int /*status*/, int /*events*/) { LoopHandle::fire(poll); });
  return state_->keep(std::move(handle));
}

void EventLoop::await(int descriptor, Event event, Duration timeout, std::function<void(bool)> callback) {
  auto ids = std::make_shared<std::pair<Id, Id>>();
  const auto finish = [this, ids, callback = std::move(callback)](bool ready) {
    cancel(ids->first);
    cancel(ids->second);
    callback(ready);
  };
  ids->first = watch(descriptor, event, [finish] { finish(true); });
  ids->second = after(timeout, [finish] { finish(false); });
}

void EventLoop::cancel(Id id) {
  if (const auto node = state_->handles.extract(id)) node.mapped()->close();
}

}  // namespace tensorcall::core
