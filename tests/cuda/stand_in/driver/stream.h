// A stream is a queue of work with a thread of its own, which runs each piece late.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "context.h"

namespace stand_in {

// A place in a stream's queue. The default one has always been reached.
struct Point {
  std::shared_ptr<Stream> stream;
  std::uint64_t position = 0;

  bool reached() const;
  // Lets go of the lock meanwhile.
  void wait() const;
};

struct Work {
  std::function<void()> run;  // Without the lock.
  std::vector<Point> after;
  // Held until the work has run. That is how memory knows that it is in use.
  std::vector<std::shared_ptr<const void>> uses;
  std::chrono::steady_clock::time_point due;
};

struct Stream : std::enable_shared_from_this<Stream> {
  enum class Kind : std::uint8_t { legacy, blocking, non_blocking };

  Stream(Context& context, Kind kind) : context(context), kind(kind) {}

  // Returns the point at which the work is done. A capturing stream takes the work and never runs it.
  Point queue(Work work);
  Point end() { return {shared_from_this(), queued_}; }
  // What work that was queued now would have to wait for.
  std::vector<Point> predecessors();
  // The host's wait. Lets go of the lock meanwhile.
  void synchronize();

  Context& context;
  const Kind kind;

 private:
  friend Point;

  void serve();

  std::deque<Work> waiting_;
  std::uint64_t queued_ = 0;
  std::uint64_t done_ = 0;
  bool has_thread_ = false;
  std::condition_variable_any arrival_;
  std::condition_variable_any progress_;
};

// The default streams are those of the current context.
std::shared_ptr<Stream> stream_of(CUstream handle);

}  // namespace stand_in
