// Turns the signals that concern a launcher into events that it waits for, so that it needs no handler.
// For a program's only thread.
#pragma once

#include <chrono>
#include <csignal>
#include <optional>

#include "cli/run/system.h"

namespace tensorcall::cli {

// Holds back SIGCHLD, SIGINT, SIGTERM and SIGHUP for as long as it lives.
class SignalQueue {
 public:
  using Clock = std::chrono::steady_clock;

  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue() { release(); }

  // Empty if none is waiting.
  std::optional<siginfo_t> take() const;
  // Readable while one is waiting.
  int descriptor() const noexcept { return readiness_->get(); }
  // Empty once the deadline has passed.
  std::optional<siginfo_t> next_before(Clock::time_point deadline) const;

  // Puts back the signal mask. A child must, since the mask survives exec.
  void release() const noexcept;

 private:
  sigset_t awaited_{};
  sigset_t original_mask_{};
  std::optional<Descriptor> readiness_;
};

}  // namespace tensorcall::cli
