// A libuv loop on a thread of its own, for all that is not on a call's path: listening, connecting and
// timers. Callbacks run on that thread, and neither block nor throw.
#pragma once

#include <sys/socket.h>

#include <cstdint>
#include <functional>
#include <memory>

#include <tensorcall/options.h>

namespace tensorcall::core {

struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() noexcept { return reinterpret_cast<sockaddr*>(&storage); }
  const sockaddr* get() const noexcept { return reinterpret_cast<const sockaddr*>(&storage); }
};

class EventLoop {
 public:
  using Callback = std::function<void()>;
  using Id = std::uint64_t;
  enum class Event : std::uint8_t { readable, writable };

  EventLoop();
  ~EventLoop();

  // Ends the thread and drops every callback that has not run. Later ones are dropped too.
  void stop();

  // From any thread.
  void post(Callback callback);
  // Returns once `callback` has run or was dropped.
  void post_and_wait(const Callback& callback);

  // From the loop's thread only. A callback, and what it holds, is freed once it is cancelled or spent.
  Id after(Duration delay, Callback callback);
  // Calls back whenever the descriptor is ready. The descriptor must stay open until the watch is cancelled.
  Id watch(int descriptor, Event event, Callback callback);
  // Calls back once, with false if the descriptor was not ready in time.
  void await(int descriptor, Event event, Duration timeout, std::function<void(bool)> callback);
  void cancel(Id id);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorcall::core
