#include "rpc/progress/poll_set.h"

#include <cassert>
#include <utility>

#include "rpc/progress/timing.h"

namespace tensorcall::rpc {

void PollSet::poll_woken(std::shared_ptr<Pollable> source, Pollable::Cause cause) {
  const Pollable::Found found = source->poll(cause);
  is_moving_bulk_ = found == Pollable::Found::bulk;
  if (found != Pollable::Found::nothing) candidate_ = std::move(source);
}

[[gnu::hot]] void PollSet::sleep_on_one(ConnectionSleep& sleep, core::Time until) {
  assert(owned_.size() <= 1);
  bool is_acquired = !owned_.empty();
  std::shared_ptr<Pollable> source = std::move(is_acquired ? owned_[0].source : candidate_);
  owned_.clear();
  if (!source) return;
  const Pollable::Found found = source->sleep_on(sleep, until, is_acquired);
  is_moving_bulk_ = found == Pollable::Found::bulk;
  if (is_acquired) {
    latest_ = source.get();
    owned_.push_back({std::move(source)});
  } else if (found >= Pollable::Found::requests) {
    candidate_ = std::move(source);
  }
}

[[gnu::hot]] void PollSet::acquire_candidate(bool is_spinning) {
  std::shared_ptr<Pollable> source = std::move(candidate_);
  if (!source || !source->acquire(is_spinning || is_moving_bulk_)) return;
  latest_ = source.get();
  owned_.push_back({std::move(source)});
}

PollSet::Sources PollSet::take_all() {
  Sources sources;
  sources.reserve(owned_.size());
  for (Owned& each : owned_) sources.push_back(std::move(each.source));
  owned_.clear();
  return sources;
}

void PollSet::add(Sources sources) {
  for (std::shared_ptr<Pollable>& source : sources) owned_.push_back({std::move(source)});
}

void PollSet::release_all() noexcept {
  for (Owned& each : owned_) {
    each.source->release(false);
    if (each.source.get() == latest_) candidate_ = std::move(each.source);
  }
  owned_.clear();
}

// Other workers then take the rest, so that the bytes of different peers move at once.
void PollSet::keep_only(std::size_t index) noexcept {
  std::swap(owned_.front(), owned_[index]);
  for (; owned_.size() > 1; owned_.pop_back()) owned_.back().source->release(false);
}

// While any has traffic, polling the others costs less than waking a thread for them would.
[[gnu::hot]] void PollSet::release_silent(core::Time now) noexcept {
  for (Owned& each : owned_) {
    if (each.silent_since == core::Time()) silent_since_ = each.silent_since = now;
  }
  std::erase_if(owned_, [&](const Owned& each) {
    const Duration budget = each.source->spin_budget();
    const bool is_silent = now - silent_since_ >= budget || now - each.silent_since >= budget + kTick;
    if (is_silent) each.source->release(true);
    return is_silent;
  });
}

}  // namespace tensorcall::rpc
