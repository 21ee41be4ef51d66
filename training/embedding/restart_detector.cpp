#include "training/embedding/restart_detector.h"

#include "training/embedding/spec.h"

namespace tensorcall::training {
namespace {

// The members of a group take this long to find a restarted rank 0.
constexpr Duration kRejoinTime = std::chrono::seconds(1);
// A frozen member must not keep the table shut. If it has used the table, its next call shows that.
constexpr Duration kAnswerTimeout = std::chrono::seconds(5);

}  // namespace

Used serve_used(const Service& service) {
  auto used = std::make_shared<std::atomic<bool>>(false);
  try {
    service.internal().serve(verb::kUsed, [used] { return used->load(); });
  } catch (const UsageError&) {
    // A trainer may make several objects for one table, and the first answers.
  }
  return used;
}

RestartDetector::RestartDetector(Service service, Used used, std::function<void()> on_restart)
    : service_(std::move(service)),
      used_(std::move(used)),
      on_restart_(std::move(on_restart)),
      joined_at_(std::make_shared<std::atomic<Clock::time_point>>(Clock::time_point::max())) {
  service_.agent().watch_members([joined_at = joined_at_](const MemberChange& /*change*/) {
    *joined_at = std::min(joined_at->load(), Clock::now());
  });
}

void RestartDetector::open(int rank) {
  std::unique_lock lock(mutex_);
  while (is_asking_) changed_.wait(lock, Clock::time_point::max());
  if (opened_by_.empty()) {
    is_asking_ = true;
    lock.unlock();
    const std::shared_ptr<void> done(nullptr, [&](void*) {
      lock.lock();
      is_asking_ = false;
      changed_.notify_all();
    });
    if (was_used_by_a_member()) on_restart_();
  }
  opened_by_.insert(rank);
}

void RestartDetector::check(int rank) {
  if (!service_.agent().options().elastic) return;
  *used_ = true;
  const std::lock_guard lock(mutex_);
  if (!opened_by_.contains(rank)) on_restart_();
}

bool RestartDetector::was_used_by_a_member() const {
  if (service_.agent().rank() == 0) {
    const Duration since_joining = std::max<Duration>(Clock::now() - joined_at_->load(), Duration::zero());
    if (since_joining < kRejoinTime) pause(kRejoinTime - since_joining);
  }
  std::vector<Future<bool>> answers;
  for (const Member& member : service_.agent().members())
    answers.push_back(service_.internal().start<bool>(member.rank, verb::kUsed));
  const Clock::time_point deadline =
      deadline_after(std::min(kAnswerTimeout, service_.agent().options().call_timeout / 2));
  for (Future<bool>& answer : answers) {
    if (!answer.wait(std::max<Duration>(deadline - Clock::now(), Duration::zero()))) answer.cancel();
    try {
      if (answer.get()) return true;
    } catch (const Error&) {
      // That member has not made the table, or does not answer.
    }
  }
  return false;
}

}  // namespace tensorcall::training
