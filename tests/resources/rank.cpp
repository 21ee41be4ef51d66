// A rank that loads its peers as a test tells it to, so that the test can watch both ends from outside.
// WINDOW replaces credit_bytes and backlog_bytes, and HANDLERS max_running_handlers. With BUSY it needs no
// telling, and never ends.

#include <fcntl.h>
#include <malloc.h>
#include <sys/prctl.h>
#include <sys/socket.h>

#include <array>
#include <atomic>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

#include "tests/resources/programs.h"
#include "tests/resources/shortage.h"

namespace tensorcall::test {
namespace {

template <class Expected, class Result>
bool ends_with(Future<Result> future) {
  try {
    future.get();
    return false;
  } catch (const Expected&) {
    return true;
  }
}

// Where the library cannot see it, and without helping the result along.
Future<> watch_idly(Future<> future) {
  while (!future.ready()) std::this_thread::sleep_for(5ms);
  return future;
}

// Large blocks have mappings of their own.
Int heap_in_use() {
  const struct mallinfo2 heap = ::mallinfo2();
  return static_cast<Int>(heap.uordblks + heap.hblkhd);
}

class Rank {
 public:
  explicit Rank(const Options& options) : agent_(options) {
    serve_as_target();
    serve_as_source();
    serve_shortages();
  }

  void run() {
    agent_.join();
    while (setting("BUSY") != 0) {
      try {
        echo_tensors(agent_, agent_, (agent_.rank() + 1) % agent_.world_size());
      } catch (const PeerLostError&) {
        // It was killed a moment before this one.
      }
    }
    // A member of an elastic group would leave at once.
    while (setting("TENSORCALL_ELASTIC") != 0) std::this_thread::sleep_for(1h);
    agent_.shutdown();
  }

 private:
  void serve_as_target() {
    agent_.serve("echo", [](Value value) { return value; });
    agent_.serve("throw", [] { throw std::out_of_range("as asked"); });
    agent_.serve("greet", [this] { was_greeted_ = true; });
    agent_.serve("was greeted", [this] { return was_greeted_.load(); });
    agent_.serve("heap in use", heap_in_use);
    agent_.serve("memory in use", [this] {
      return heap_in_use() + static_cast<Int>(agent_.stats().held_bytes + agent_.stats().shared_pool_bytes);
    });
    agent_.serve("served", [this] { return served_.load(); });
    agent_.serve("slowly",
                 [this](const Tensor&) {
                   std::this_thread::sleep_for(20us);
                   ++served_;
                 },
                 {.serial = true});
    agent_.serve("make", [this](Int size) {
      ++served_;
      return bytes_of(size);
    });
    // It answers long after its caller has given up.
    agent_.serve("put off",
                 [this](Responder<> responder) {
                   put_off_.push_back(std::move(responder));
                   if (put_off_.size() <= 100) return;
                   put_off_.front().reply(1);
                   put_off_.pop_front();
                 },
                 {.serial = true});
    agent_.serve("relay",
                 [this](int peer, const std::string& function) { return agent_.call(peer, function, 0); });
    agent_.serve("nap", [](const Tensor&) { std::this_thread::sleep_for(100ms); });
    agent_.serve("reset", [] {
      std::vector<int> connections;
      for (int fd = 3; fd < 256; ++fd) {
        sockaddr_storage peer{};
        socklen_t size = sizeof peer;
        if (::fcntl(fd, F_GETFD) == FD_CLOEXEC &&
            ::getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size) == 0)
          connections.push_back(fd);
      }
      for (const int fd : connections) ::shutdown(fd, SHUT_RDWR);
    });
  }

  void serve_as_source() {
    agent_.serve("flood with sends", [this](int peer, int count, Int size) {
      for (int i = 0; i < count; ++i) agent_.send(peer, "slowly", bytes_of(size));
    });
    agent_.serve("flood with calls",
                 [this](int peer, int count, Int size) { return flood(peer, count, size); });
    agent_.serve("start fetching", [this](int peer, int count, Int size) {
      const std::lock_guard lock(mutex_);
      for (int i = 0; i < count; ++i)
        fetches_.push_back(agent_.call_async<Tensor>(peer, "make", size).then([](const Tensor& each) {
          return each.numel();
        }));
      agent_.call_async(peer, "greet");
    });
    agent_.serve("finish fetching", [this] {
      const std::lock_guard lock(mutex_);
      Int total = 0;
      for (Future<Int>& each : std::exchange(fetches_, {})) total += each.get();
      return total;
    });
    agent_.serve("mix", [this](int peer, Int count) {
      for (Int made = 0; made < count;) made += mix(peer);
    });
    agent_.serve("burst", [this](int peer) {
      for (Int size = 20'000; size < 30'000'000; size *= 4) echo_tensors(agent_, agent_, peer, size);
      std::vector<Future<>> naps(100);
      // One for all: malloc may keep what a hundred have taken, and that is none of the agent's doing.
      const Tensor load = bytes_of(500'000);
      for (Future<>& each : naps) each = agent_.call_async(peer, "nap", load);
      for (Future<>& each : naps) each.get();
    });
  }

  void serve_shortages() {
    agent_.serve("run short",
                 [](int shortage, Int amount) { run_short_of(static_cast<Shortage>(shortage), amount); });
    // Returns the error's text, if there was one.
    agent_.serve("echo tensors", [this](int peer, int wait_limit_ms) -> std::string {
      try {
        const Caller caller = agent_.with_options({.timeout = std::chrono::milliseconds(wait_limit_ms)});
        echo_tensors(agent_, caller, peer);
        // It is received into a mapping of its own.
        caller.call(peer, "echo", bytes_of(3'000'000));
        return {};
      } catch (const Error& error) {
        return error.what();
      }
    });
    agent_.serve("transport to", [this](int peer) { return agent_.stats(peer).transport; });
    // Keeps its thread while other threads must bring it a reply, a timeout and another reply.
    agent_.serve("occupy", [this] {
      watch_idly(agent_.call_async(0, "hold", 0)).get();
      require(ends_with<TimeoutError>(
          watch_idly(agent_.with_options({.timeout = 10ms}).call_async(0, "ignore", 0))));
      watch_idly(agent_.call_async(0, "hold", 0)).get();
    });
    agent_.serve("wait for a continuation that waits", [this] {
      const auto time_out = [this](const Value&) {
        return ends_with<TimeoutError>(agent_.with_options({.timeout = 10ms}).call_async(0, "ignore", 0));
      };
      return agent_.call_async(0, "echo", 0).then(time_out).get();
    });
  }

  // As fast as calls are accepted. Returns how often one was not.
  int flood(int peer, int count, Int size) {
    int refusals = 0;
    std::deque<Future<>> open;
    for (int accepted = 0; accepted < count;) {
      Future<> future = agent_.call_async(peer, "slowly", bytes_of(size));
      if (!future.ready()) {
        open.push_back(std::move(future));
      } else if (ends_with<OverloadedError>(std::move(future))) {
        ++refusals;
        for (std::size_t half = open.size() / 2; open.size() > half; open.pop_front()) open.front().get();
        continue;
      }
      ++accepted;
    }
    for (Future<>& future : open) future.get();
    return refusals;
  }

  // Returns how many calls it made.
  Int mix(int peer) {
    constexpr Int kBatches = 20;
    std::array<Future<Int>, 500> batch;
    Future<> late = agent_.with_options({.timeout = 1ms}).call_async(peer, "put off");
    Future<> cancelled = agent_.call_async(peer, "put off");
    require(cancelled.cancel() && ends_with<CancelledError>(std::move(cancelled)));
    require(ends_with<RemoteError>(agent_.call_async(peer, "throw")));
    require(ends_with<UnknownFunctionError>(agent_.call_async(peer, "nothing")));
    require(agent_.call<Tensor>(peer, "echo", bytes_of(50'000)).numel() == 50'000);
    require(agent_.call<Int>(peer, "relay", agent_.rank(), "echo") == 0);
    require(agent_.call_async<Int>(peer, "echo", 1).then([](Int one) { return one + 1; }).get() == 2);
    for (Int round = 0; round < kBatches; ++round) {
      agent_.send(peer, "echo", round);
      agent_.call_async(peer, "echo", round);
      for (Future<Int>& each : batch) each = agent_.call_async<Int>(peer, "echo", round);
      require(agent_.call<Int>(peer, "echo", round) == round);
      for (Future<Int>& each : batch) require(each.get() == round);
    }
    require(ends_with<TimeoutError>(std::move(late)));
    return 7 + kBatches * (std::ssize(batch) + 3);
  }

  std::atomic<Int> served_{0};
  std::atomic<bool> was_greeted_{false};
  std::deque<Responder<>> put_off_;
  std::mutex mutex_;
  std::vector<Future<Int>> fetches_;
  ProcessGroupAgent agent_;
};

}  // namespace
}  // namespace tensorcall::test

int main() {
  using namespace tensorcall::test;
  end_with_the_test();
  // Where huge pages are always on, each thread's stack and heap would count as megabytes.
  ::prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0);
  auto options = tensorcall::Options::from_env();
  options.log_level = tensorcall::LogLevel::error;
  if (const Int window = setting("WINDOW")) options.credit_bytes = options.backlog_bytes = window;
  if (const Int handlers = setting("HANDLERS")) options.max_running_handlers = static_cast<int>(handlers);
  Rank(options).run();
}
