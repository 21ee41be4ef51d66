#include "cli/run/signal_queue.h"

#include <sys/signalfd.h>

#include <ctime>

namespace tensorcall::cli {
namespace {

bool is_ignored(int signal) {
  struct sigaction action {};
  sigaction(signal, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

}  // namespace

SignalQueue::SignalQueue() {
  // If this process inherited an ignored SIGCHLD, the kernel would discard the ranks' statuses.
  std::signal(SIGCHLD, SIG_DFL);

  sigemptyset(&awaited_);
  for (const int signal : {SIGCHLD, SIGINT, SIGTERM}) sigaddset(&awaited_, signal);
  // A held signal arrives even if it is ignored, which would defeat nohup.
  if (!is_ignored(SIGHUP)) sigaddset(&awaited_, SIGHUP);
  readiness_.emplace(check(signalfd(-1, &awaited_, SFD_CLOEXEC), "cannot wait for signals"));

  // A closed standard error must not kill the launcher halfway through stopping a job.
  sigset_t held = awaited_;
  sigaddset(&held, SIGPIPE);
  sigprocmask(SIG_BLOCK, &held, &original_mask_);
}

std::optional<siginfo_t> SignalQueue::take() const {
  const timespec no_wait{};
  if (siginfo_t signal{}; sigtimedwait(&awaited_, &signal, &no_wait) > 0) return signal;
  return std::nullopt;
}

// Suspending and resuming the job interrupts the wait.
std::optional<siginfo_t> SignalQueue::next_before(Clock::time_point deadline) const {
  for (auto now = Clock::now(); now < deadline; now = Clock::now()) {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(deadline - now);
    const timespec timeout{seconds.count(), std::chrono::nanoseconds(deadline - now - seconds).count()};
    if (siginfo_t signal{}; sigtimedwait(&awaited_, &signal, &timeout) > 0) return signal;
  }
  return std::nullopt;
}

void SignalQueue::release() const noexcept { sigprocmask(SIG_SETMASK, &original_mask_, nullptr); }

}  // namespace tensorcall::cli
