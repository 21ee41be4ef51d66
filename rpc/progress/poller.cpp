#include "rpc/progress/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>

#include "rpc/progress/spinner.h"

namespace tensorcall::rpc {
namespace {

using namespace std::chrono_literals;

constexpr Poller::Token kBell = 0;
// Past this, asking epoll is cheaper than asking each connection.
constexpr std::size_t kMaxWatched = 32;
// How long an armed connection may wait while others keep the leader spinning. That grows while all of them
// stay silent, but not until a caller would give up polling for its reply.
constexpr Duration kLeastEpollGap = 40us;
constexpr Duration kMostEpollGap = 125us;
constexpr Duration kEpollGapStep = 2us;
constexpr std::chrono::milliseconds kReminderEvery = 1ms;

}  // namespace

Poller::Poller()
    : epoll_(core::check(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set")),
      bell_(core::check(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "cannot create an eventfd")) {
  // Edge-triggered, so that it never has to be read.
  control(EPOLL_CTL_ADD, bell_.get(), EPOLLIN | EPOLLET, kBell);
  watched_.reserve(kMaxWatched);
}

Poller::Token Poller::add(std::weak_ptr<Source> source) {
  const std::lock_guard lock(mutex_);
  sources_.emplace(++last_token_, std::move(source));
  return last_token_;
}

void Poller::remove(Token token) noexcept {
  const std::lock_guard lock(mutex_);
  sources_.erase(token);
}

void Poller::control(int operation, int descriptor, std::uint32_t events, Token token) {
  epoll_event event{.events = events, .data = {.u64 = token}};
  const int result = ::epoll_ctl(epoll_.get(), operation, descriptor, &event);
  if (operation != EPOLL_CTL_DEL) core::check(result, "cannot watch a connection");
}

void Poller::wake(Token token) {
  {
    const std::lock_guard lock(mutex_);
    if (woken_.empty() || woken_.back() != token) woken_.push_back(token);
    has_woken_ = true;
  }
  rouse();
}

void Poller::remind(Token token) {
  {
    const std::lock_guard lock(mutex_);
    to_remind_.push_back(token);
    has_woken_ = true;
  }
  rouse();
}

void Poller::interrupt() noexcept {
  interrupted_ = true;
  rouse();
}

void Poller::rouse() noexcept {
  if (asleep_ && asleep_.exchange(false)) ::eventfd_write(bell_.get(), 1);
}

void Poller::run() {
  now_ = core::Clock::now();
  Spinner spinner(now_);
  while (true) {
    if (has_woken_ || (now_ >= next_epoll_ && (!watched_.empty() || interrupted_))) {
      poll_armed(false);
      next_epoll_ = now_ + std::min(kLeastEpollGap + empty_epolls_ * kEpollGapStep, kMostEpollGap);
    }
    if (now_ >= next_reminder_) give_reminders();
    bool busy = poll_watched();
    for (int polls = Spinner::polls_per_pause(); --polls > 0 && !busy && !interrupted_;)
      busy = poll_watched();
    if (interrupted_) break;
    const bool sleep = !busy && (watched_.empty() || !spinner.pause(now_));
    if (sleep) {
      unwatch_all();
      poll_armed(true);
    }
    now_ = core::Clock::now();
    if (sleep && interrupted_) break;
    if (sleep) spinner = Spinner(now_);
    if (busy) spinner.restart(now_);
  }
  // Relaxed: the caller next takes the lock under which interrupts are made.
  interrupted_.store(false, std::memory_order_relaxed);
}

void Poller::unwatch_all() noexcept {
  for (const Watched& watched : watched_) watched.source->unwatch();
  watched_.clear();
}

bool Poller::poll_watched() {
  bool busy = false;
  for (std::size_t i = 0; i < watched_.size();) {
    Watched& watched = watched_[i];
    if (watched.extension != Duration::zero()) watched.until = now_ + watched.extension;
    watched.extension = watched.source->poll(Source::Cause::watched);
    busy = busy || watched.extension != Duration::zero();
    if (watched.extension != Duration::zero() || now_ < watched.until) {
      ++i;
      continue;
    }
    watched.source->unwatch();
    std::swap(watched, watched_.back());
    watched_.pop_back();
  }
  return busy;
}

void Poller::poll_armed(bool sleep) {
  if (sleep) asleep_ = true;
  std::array<epoll_event, 64> events;
  const int longest = reminded_.empty() ? -1 : static_cast<int>(kReminderEvery.count());
  const int timeout = sleep && !has_woken_ && !interrupted_ ? longest : 0;
  const int count = ::epoll_wait(epoll_.get(), events.data(), events.size(), timeout);
  if (sleep) asleep_ = false;
  ++empty_epolls_;
  for (int i = 0; i < count; ++i) {
    const Token token = events[i].data.u64;
    if (token == kBell) continue;
    empty_epolls_ = 0;
    poll(token, Source::Cause::descriptor_ready);
  }
  if (!has_woken_) return;
  std::unique_lock lock(mutex_);
  const std::vector<Token> woken = std::exchange(woken_, {});
  if (reminded_.empty() && !to_remind_.empty()) next_reminder_ = core::Clock::now() + kReminderEvery;
  reminded_.insert(reminded_.end(), to_remind_.begin(), to_remind_.end());
  to_remind_.clear();
  has_woken_ = false;
  lock.unlock();
  for (const Token token : woken) poll(token, Source::Cause::woken);
}

void Poller::give_reminders() {
  std::erase_if(reminded_, [&](Token token) {
    const std::shared_ptr<Source> source = find(token);
    return !source || !source->on_reminder();
  });
  next_reminder_ = reminded_.empty() ? core::kNever : now_ + kReminderEvery;
}

std::shared_ptr<Source> Poller::find(Token token) {
  const std::lock_guard lock(mutex_);
  const auto found = sources_.find(token);
  return found != sources_.end() ? found->second.lock() : nullptr;
}

void Poller::poll(Token token, Source::Cause cause) {
  std::shared_ptr<Source> source = find(token);
  const Duration extension = source ? source->poll(cause) : Duration::zero();
  if (extension == Duration::zero()) return;
  const auto known = std::find_if(watched_.begin(), watched_.end(),
                                  [&](const Watched& each) { return each.source == source; });
  if (known != watched_.end()) {
    known->extension = extension;
  } else if (watched_.size() < kMaxWatched) {
    source->watch();
    watched_.push_back({.source = std::move(source), .extension = extension});
  }
}

}  // namespace tensorcall::rpc
