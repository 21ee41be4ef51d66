#include "core/event_loop.h"

#include <netdb.h>
#include <pthread.h>

#include <cstring>
#include <future>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>
#include <unordered_map>

#include <uv.h>

#include "core/system.h"

namespace tensorcall::core {
namespace {

// libuv's error codes are negated errno values.
void check_uv(int result) {
  if (result < 0) throw_system_error("cannot start the event loop", -result);
}

// libuv needs a handle's memory until its close callback, which therefore frees it.
struct Handle {
  uv_any_handle uv{};
  EventLoop::Callback callback;

  static void fire(void* handle) {
    static_cast<Handle*>(static_cast<uv_handle_t*>(handle)->data)->callback();
  }
  void close() {
    uv_close(&uv.handle, [](uv_handle_t* closed) { delete static_cast<Handle*>(closed->data); });
  }
};

struct Lookup {
  Lookup(const std::string& host, std::uint16_t port, int flags) {
    const addrinfo hints{.ai_flags = flags | AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* found = nullptr;
    if (const int status = ::getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
        status != 0) {
      reason = status == EAI_SYSTEM ? error_text(errno) : ::gai_strerror(status);
      return;
    }
    for (const addrinfo* each = found; each != nullptr; each = each->ai_next) {
      SocketAddress& address = addresses.emplace_back();
      address.size = each->ai_addrlen;
      std::memcpy(&address.storage, each->ai_addr, each->ai_addrlen);
    }
    ::freeaddrinfo(found);
  }

  std::vector<SocketAddress> addresses;
  std::string reason;
};

}  // namespace

struct EventLoop::State {
  struct RunningLookup {
    std::function<void(std::vector<SocketAddress>, std::string)> callback;
    std::jthread thread;
  };

  uv_loop_t loop{};
  uv_async_t wakeup{};
  std::thread thread;

  std::mutex mutex;
  std::vector<Callback> posted;
  bool stopping = false;

  // The loop thread's own.
  std::unordered_map<Id, Handle*> handles;
  Id last_id = 0;
  std::list<RunningLookup> lookups;

  Id keep(std::unique_ptr<Handle> handle) {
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
    lookups.clear();
    for (const auto& [id, handle] : std::exchange(handles, {})) handle->close();
    uv_close(reinterpret_cast<uv_handle_t*>(&wakeup), nullptr);
  }
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {
  check_uv(uv_loop_init(&state_->loop));
  check_uv(uv_async_init(&state_->loop, &state_->wakeup,
                         [](uv_async_t* wakeup) { static_cast<State*>(wakeup->data)->drain(); }));
  state_->wakeup.data = state_.get();
  state_->thread = std::thread([loop = &state_->loop] {
    ::pthread_setname_np(::pthread_self(), "tc-loop");
    uv_run(loop, UV_RUN_DEFAULT);
  });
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
  auto handle = std::make_unique<Handle>();
  handle->callback = [this, id = state_->last_id + 1, callback = std::move(callback)] {
    cancel(id);
    callback();
  };
  uv_timer_init(&state_->loop, &handle->uv.timer);
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(std::max(delay, Duration::zero()));
  uv_timer_start(
      &handle->uv.timer, [](uv_timer_t* timer) { Handle::fire(timer); },
      static_cast<std::uint64_t>(milliseconds.count()), 0);
  return state_->keep(std::move(handle));
}

EventLoop::Id EventLoop::watch(int descriptor, Event event, Callback callback) {
  auto handle = std::make_unique<Handle>();
  handle->callback = std::move(callback);
  if (uv_poll_init(&state_->loop, &handle->uv.poll, descriptor) < 0) return 0;
  uv_poll_start(&handle->uv.poll, event == Event::readable ? UV_READABLE : UV_WRITABLE,
                [](uv_poll_t* poll, int /*status*/, int /*events*/) { Handle::fire(poll); });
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

void EventLoop::resolve(const std::string& host, std::uint16_t port,
                        std::function<void(std::vector<SocketAddress>, std::string)> callback) {
  if (Lookup literal(host, port, AI_NUMERICHOST); !literal.addresses.empty()) {
    return callback(std::move(literal.addresses), {});
  }
  // Not uv_getaddrinfo: at exit libuv waits for its pool's threads, even in a forked child, which has none.
  const auto lookup = state_->lookups.insert(state_->lookups.end(), {.callback = std::move(callback)});
  const auto finish = [this, lookup](std::vector<SocketAddress> addresses, std::string reason) {
    const auto done = std::move(lookup->callback);
    state_->lookups.erase(lookup);
    done(std::move(addresses), std::move(reason));
  };
  try {
    lookup->thread = std::jthread([this, host, port, finish] {
      post([finish, found = Lookup(host, port, 0)] { finish(found.addresses, found.reason); });
    });
  } catch (const std::system_error& error) {
    finish({}, std::string("cannot start a thread to look the name up: ") + error.what());
  }
}

}  // namespace tensorcall::core
