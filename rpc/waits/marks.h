// What calls note as they go, so that OpenCalls can later tell who waits for whom. Any thread may read and
// write these. All is relaxed: the marks stand for no other data, and only a report depends on them.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>

#include "core/os/clock.h"

namespace tensorcall::rpc {

// Python numbers its threads in the same way.
using ThreadId = std::uint64_t;
inline ThreadId this_thread_id() noexcept { return ::pthread_self(); }

template <class T>
class Mark {
 public:
  T get() const noexcept { return value_.load(std::memory_order_relaxed); }
  void set(T value) noexcept { value_.store(value, std::memory_order_relaxed); }

 private:
  std::atomic<T> value_{};
};

// Of a call that is being served.
struct HandlerMarks {
  enum class Stage : std::uint8_t {
    queued,
    awaits_batch,
    // Its batch runs under the name of the call whose key is in `other`.
    follows_batch,
    running,
    in_collective,
    // Its handler waits for the value of the reference whose hash is in `other`.
    awaits_value,
    returned
  };

  // The scope of a handler, on its thread.
  class Running {
   public:
    Running(HandlerMarks& marks, core::Time now) noexcept : marks_(marks) {
      marks.since.set(now);
      marks.thread.set(this_thread_id());
      marks.stage.set(Stage::running);
    }
    Running(const Running&) = delete;
    Running& operator=(const Running&) = delete;
    ~Running() { marks_.stage.set(Stage::returned); }

   private:
    HandlerMarks& marks_;
  };

  // The scope of a wait that is for no call. It does nothing unless a handler runs on this thread.
  class Blocked {
   public:
    explicit Blocked(Stage stage, std::uint64_t other = 0) noexcept;
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked() {
      if (marks_ != nullptr) marks_->stage.set(Stage::running);
    }

   private:
    HandlerMarks* marks_ = nullptr;
  };

  Mark<core::Time> since;
  Mark<ThreadId> thread;
  // That of the event loop on which the handler goes on as a coroutine, or 0.
  Mark<ThreadId> loop;
  Mark<std::uint64_t> other;
  Mark<Stage> stage;
};

// Of a call that this agent has made.
struct CallerMarks {
  // The scope of a thread's wait for the call.
  class Blocked {
   public:
    explicit Blocked(CallerMarks& marks) noexcept : marks_(marks) { marks.thread.set(this_thread_id()); }
    Blocked(const Blocked&) = delete;
    Blocked& operator=(const Blocked&) = delete;
    ~Blocked() { marks_.thread.set(0); }

   private:
    CallerMarks& marks_;
  };

  // The thread that waits for it, or 0.
  Mark<ThreadId> thread;
  // The key of the served call whose handler has made it or awaits it, or 0.
  Mark<std::uint64_t> handler;
  Mark<bool> is_awaited;
};

}  // namespace tensorcall::rpc
