// Finds the connections that have something to do. Those with recent traffic are polled directly, with their
// wake-ups turned off. The rest are armed, and found through epoll.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/os/clock.h"
#include "core/os/system.h"

namespace tensorcall::rpc {

// Something that the leading thread polls.
class Source {
 public:
  enum class Cause : std::uint8_t {
    // The leader is spinning, and will be back. Only such a turn may be skipped.
    watched,
    woken,
    descriptor_ready,
  };

  virtual ~Source() = default;

  // Returns for how long more traffic is likely, or zero.
  virtual Duration poll(Cause cause) noexcept = 0;
  // Between these two, `poll` is called without any wake-up.
  virtual void watch() noexcept {}
  virtual void unwatch() noexcept {}
  // Returns whether it wants another.
  virtual bool on_reminder() noexcept { return false; }
};

class Poller {
 public:
  using Token = std::uint64_t;

  Poller();

  // From any thread. A token is never reused, so a stale one is harmless.
  Token add(std::weak_ptr<Source> source);
  void remove(Token token) noexcept;
  // epoll_ctl, on behalf of a source.
  void control(int operation, int descriptor, std::uint32_t events, Token token);
  // Has the source polled soon.
  void wake(Token token);
  // Gives the source a reminder in about a millisecond.
  void remind(Token token);
  // Makes the current `run`, or else the next, return.
  void interrupt() noexcept;

  // From the leading thread only. Polls at least once, and then spins or sleeps until it is interrupted.
  void run();
  // `interrupt` from inside `run`, where nobody is asleep.
  void interrupt_self() noexcept { interrupted_.store(true, std::memory_order_relaxed); }
  void unwatch_all() noexcept;
  // When `run` last looked at the clock, which is shortly before it returned.
  core::Time last_time() const noexcept { return now_; }

 private:
  struct Watched {
    std::shared_ptr<Source> source;
    core::Time until;
    // Counts from the next look at the clock, so that a handler's own time does not use it up.
    Duration extension{};
  };

  bool poll_watched();
  void poll_armed(bool sleep);
  void poll(Token token, Source::Cause cause);
  void give_reminders();
  std::shared_ptr<Source> find(Token token);
  void rouse() noexcept;

  core::Descriptor epoll_;
  core::Descriptor bell_;

  std::mutex mutex_;
  std::unordered_map<Token, std::weak_ptr<Source>> sources_;
  Token last_token_ = 0;
  std::vector<Token> woken_;
  std::vector<Token> to_remind_;

  // A waker sets one of the first two and then reads the third; the leader does the reverse. All of these are
  // sequentially consistent, so that one side always sees the other.
  std::atomic<bool> has_woken_{false};
  std::atomic<bool> interrupted_{false};
  std::atomic<bool> asleep_{false};

  std::vector<Watched> watched_;
  std::vector<Token> reminded_;
  core::Time now_;
  core::Time next_reminder_ = core::kNever;
  core::Time next_epoll_;
  // In a row.
  std::int64_t empty_epolls_ = 0;
};

}  // namespace tensorcall::rpc
