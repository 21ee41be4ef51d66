#include "training/embedding/steps.h"

#include <algorithm>

#include <fmt/format.h>

namespace tensorcall::training {

Steps::Steps(Service service, const TableSpec& spec, std::function<void(const Pushes&)> apply)
    : service_(std::move(service)),
      trainers_(spec.trainers),
      shrinks_(spec.on_loss == TableOptions::OnLoss::shrink),
      apply_(std::move(apply)) {}

void Steps::push(Push push) {
  const int rank = push.call.caller();
  // One that it replaces has timed out, and is dropped outside the lock.
  Pushes::node_type replaced;
  std::unique_lock lock(mutex_);
  excused_.erase(rank);
  std::erase(lost_, rank);
  replaced = pushes_.extract(rank);
  pushes_.emplace(rank, std::move(push));
  advance(std::move(lock));
}

void Steps::excuse(int rank) {
  std::unique_lock lock(mutex_);
  excused_.insert(rank);
  // All have run out of data, so the next epoch starts with all that are still in the group.
  if (std::ranges::includes(excused_, trainers_)) {
    const std::vector<int> gone = service_.those_that_left(trainers_);
    excused_ = {gone.begin(), gone.end()};
  }
  advance(std::move(lock));
}

void Steps::review() {
  std::unique_lock lock(mutex_);
  lost_.clear();
  for (const int rank : service_.those_that_left(trainers_)) {
    if (shrinks_) excused_.insert(rank);
    if (!excused_.contains(rank)) lost_.push_back(rank);
  }
  advance(std::move(lock));
}

std::vector<int> Steps::missing() {
  const std::lock_guard lock(mutex_);
  return missing_locked();
}

std::vector<int> Steps::missing_locked() const {
  std::vector<int> missing;
  std::ranges::copy_if(trainers_, std::back_inserter(missing), [&](int rank) {
    const auto push = pushes_.find(rank);
    return !excused_.contains(rank) && (push == pushes_.end() || push->second.call.cancelled());
  });
  return missing;
}

void Steps::advance(std::unique_lock<std::mutex> lock) {
  const std::vector<int> lost = lost_;
  if (lost.empty() && !missing_locked().empty()) return;
  Pushes pushes = std::exchange(pushes_, {});
  const std::set<int> excused = excused_;
  lock.unlock();
  std::erase_if(
      pushes, [&](const auto& each) { return excused.contains(each.first) && each.second.call.cancelled(); });
  if (pushes.empty()) return;
  try {
    if (!lost.empty()) {
      throw PeerLostError(
          fmt::format("a step of {} was not taken, since the trainer with rank {} has left the group. To go "
                      "on without it, make the table with on_loss set to shrink",
                      service_.title(), lost.front()));
    }
    apply_(pushes);
  } catch (const std::exception&) {
    for (auto& [rank, push] : pushes) push.responder.fail(std::current_exception());
    return;
  }
  for (auto& [rank, push] : pushes) push.responder.reply(static_cast<int>(pushes.size()));
}

}  // namespace tensorcall::training
