// The sources that one worker owns, and polls without any wake-up. Not thread-safe.
#pragma once

#include <memory>
#include <vector>

#include "rpc/progress/pollable.h"
#include "rpc/progress/spin_policy.h"

namespace tensorcall::rpc {

class PollSet {
 public:
  using Sources = std::vector<std::shared_ptr<Pollable>>;

  bool empty() const noexcept { return owned_.empty(); }
  bool is_moving_bulk() const noexcept { return is_moving_bulk_; }

  // That of its first source, or else of its candidate.
  bool is_in_memory() const noexcept {
    const Pollable* source = empty() ? candidate_.get() : owned_[0].source.get();
    return source != nullptr && source->is_in_memory();
  }

  // Polls a source that it need not own.
  void poll_woken(std::shared_ptr<Pollable> source, Pollable::Cause cause);
  // As Pollable::sleep_on, for its only source or else its candidate. It keeps that if more requests are
  // likely.
  void sleep_on_one(ConnectionSleep& sleep, core::Time until);
  // Whether the source that last had traffic is not owned, and may well have more.
  bool has_candidate() const noexcept { return candidate_ != nullptr; }
  // Both end that state.
  void acquire_candidate(bool is_spinning = false);
  void forget_candidate() noexcept { candidate_ = nullptr; }

  // These pass ownership on without a word to the sources.
  Sources take_all();
  void add(Sources sources);
  void release_all() noexcept;

  void poll_once() {
    poll_each([] { return true; });
  }
  // Polls until `has_work()`, or until every source has been silent for its budget and is released. `now`
  // follows the clock.
  template <class HasWork>
  void spin(core::Time& now, HasWork has_work) {
    for (Spinner spinner(now); !empty();) {
      bool is_busy = false;
      for (int polls = Spinner::polls_per_pause(); polls != 0 && !is_busy; --polls) {
        is_busy = poll_each(has_work);
        if (has_work()) return;
      }
      now = core::Clock::now();
      release_silent(now);
      if (is_busy) {
        spinner.restart(now);
      } else if (!spinner.pause(now)) {
        release_all();
      }
    }
  }

 private:
  struct Owned {
    std::shared_ptr<Pollable> source;
    // Unset after traffic, until the next look at the clock. So a handler's own time does not use it up.
    core::Time silent_since;
  };

  // After a reply it is the caller's turn, unless that had a continuation.
  template <class HasWork>
  bool poll_each(HasWork has_work) {
    bool is_busy = false;
    for (std::size_t i = 0; i < owned_.size(); ++i) {
      const Pollable::Found found = owned_[i].source->poll(Pollable::Cause::spinning);
      if (found == Pollable::Found::nothing || (found == Pollable::Found::replies && !has_work())) continue;
      owned_[i].silent_since = {};
      latest_ = owned_[i].source.get();
      is_busy = true;
      is_moving_bulk_ = found == Pollable::Found::bulk;
      if (is_moving_bulk_ && owned_.size() > 1) keep_only(i);
    }
    return is_busy;
  }
  void keep_only(std::size_t index) noexcept;
  void release_silent(core::Time now) noexcept;

  std::vector<Owned> owned_;
  core::Time silent_since_;
  // Only compared.
  const Pollable* latest_ = nullptr;
  std::shared_ptr<Pollable> candidate_;
  bool is_moving_bulk_ = false;
};

}  // namespace tensorcall::rpc
