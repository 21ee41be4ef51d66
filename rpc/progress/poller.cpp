#include "rpc/progress/poller.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <tuple>
#include <utility>

#include <tensorcall/detail/small_vector.h>

#include "rpc/progress/timing.h"

namespace tensorcall::rpc {
namespace {

constexpr Poller::Token kBellToken = 1;
constexpr Poller::Token kTickToken = 2;

}  // namespace

Poller::Poller()
    : epoll_(core::check(::epoll_create1(EPOLL_CLOEXEC), "cannot create an epoll set")),
      bell_(core::check(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC), "cannot create an eventfd")),
      tick_(core::check(::timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC),
                        "cannot create a timer")),
      last_token_(kTickToken) {
  // Edge-triggered, so that each wakes one worker, and the bell never has to be read.
  for (const auto& [descriptor, token] :
       {std::pair(bell_.get(), kBellToken), std::pair(tick_.get(), kTickToken)}) {
    epoll_event event{.events = EPOLLIN | EPOLLET, .data = {.u64 = token}};
    core::check(::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event), "cannot set up an epoll set");
  }
}

Poller::Token Poller::add(std::weak_ptr<Pollable> source) {
  const std::lock_guard lock(mutex_);
  sources_.emplace(++last_token_, std::move(source));
  return last_token_;
}

void Poller::remove(Token token) noexcept {
  const std::lock_guard lock(mutex_);
  sources_.erase(token);
}

void Poller::control(int operation, int descriptor, std::uint32_t events, Token token) {
  epoll_event event{.events = events | EPOLLET, .data = {.u64 = token}};
  const int result = ::epoll_ctl(epoll_.get(), operation, descriptor, &event);
  if (operation != EPOLL_CTL_DEL) core::check(result, "cannot watch a connection");
}

// Whoever takes a token rings for the next.
void Poller::wake(Token token) {
  std::unique_lock lock(mutex_);
  const bool is_first = woken_.empty();
  if (is_first || woken_.back() != token) woken_.push_back(token);
  lock.unlock();
  if (is_first) ring();
}

void Poller::ring() noexcept { ::eventfd_write(bell_.get(), 1); }

[[gnu::hot]] Poller::Event Poller::wait(Duration timeout) {
  const auto milliseconds = static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count());
  epoll_event event{};
  int count = 0;
  while ((count = ::epoll_wait(epoll_.get(), &event, 1, milliseconds)) < 0 && errno == EINTR) {
  }
  if (count <= 0) return {};
  Token token = event.data.u64;
  if (token == kTickToken) {
    std::uint64_t expirations = 0;
    std::ignore = ::read(tick_.get(), &expirations, sizeof expirations);
    return {Event::Kind::tick};
  }
  if (token != kBellToken) {
    const bool is_over = (event.events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    return {Event::Kind::descriptor, find(token),
            is_over ? Pollable::Cause::hung_up : Pollable::Cause::descriptor_ready};
  }
  if (const std::lock_guard lock(mutex_); !woken_.empty()) {
    token = woken_.front();
    woken_.pop_front();
    if (!woken_.empty()) ring();
  }
  return {Event::Kind::bell, find(token)};
}

void Poller::start_ticking() noexcept {
  const std::lock_guard lock(mutex_);
  set_ticking(true);
}

void Poller::add_to_tick(Token token) {
  const std::lock_guard lock(mutex_);
  ticked_.push_back(token);
  set_ticking(true);
}

void Poller::tick_sources(core::Time now) {
  detail::SmallVector<Token, 16> tokens;
  std::unique_lock lock(mutex_);
  tokens.append(ticked_);
  ticked_.clear();
  lock.unlock();
  for (const Token token : tokens) {
    if (const std::shared_ptr<Pollable> source = find(token); source && source->on_tick(now))
      add_to_tick(token);
  }
}

void Poller::stop_ticking_unless_wanted() noexcept {
  const std::lock_guard lock(mutex_);
  set_ticking(!ticked_.empty());
}

bool Poller::restart_timer(core::Time now) noexcept {
  const std::lock_guard lock(mutex_);
  if (now < earliest_tick_.load(std::memory_order_relaxed)) return false;
  set_timer(kTick);
  return true;
}

void Poller::set_ticking(bool is_on) noexcept {
  if (is_on != (earliest_tick_.load(std::memory_order_relaxed) != core::kNever))
    set_timer(is_on ? kTick : Duration::zero());
}

void Poller::set_timer(Duration period) noexcept {
  earliest_tick_.store(period == Duration::zero() ? core::kNever : core::after(period / 2),
                       std::memory_order_relaxed);
  const itimerspec setting{.it_interval = core::to_timespec(period), .it_value = core::to_timespec(period)};
  ::timerfd_settime(tick_.get(), 0, &setting, nullptr);
}

core::Descriptor Poller::take_alarm() noexcept {
  const std::lock_guard lock(mutex_);
  if (alarms_.empty()) return core::Descriptor(::eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  core::Descriptor alarm = std::move(alarms_.back());
  alarms_.pop_back();
  return alarm;
}

void Poller::give_back(core::Descriptor alarm) {
  const std::lock_guard lock(mutex_);
  alarms_.push_back(std::move(alarm));
}

void Poller::trim() noexcept {
  const std::lock_guard lock(mutex_);
  alarms_.clear();
}

std::shared_ptr<Pollable> Poller::find(Token token) {
  const std::lock_guard lock(mutex_);
  const auto found = sources_.find(token);
  return found != sources_.end() ? found->second.lock() : nullptr;
}

}  // namespace tensorcall::rpc
