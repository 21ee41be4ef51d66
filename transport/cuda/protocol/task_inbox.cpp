#include "transport/cuda/protocol/task_inbox.h"

#include <utility>

namespace tensorcall::transport::cuda {

void TaskInbox::post(std::function<void()> work) {
  if (lineage_.forked()) return;
  std::unique_lock lock(mutex_);
  if (closed_) return;
  posted_.push_back(std::move(work));
  has_posted_.store(true, std::memory_order_relaxed);
  if (posted_.size() != 1 || !waker_) return;
  const Connection::Waker waker = waker_;
  lock.unlock();
  waker();
}

void TaskInbox::run_posted() {
  if (!has_posted_.load(std::memory_order_relaxed)) return;
  std::unique_lock lock(mutex_);
  has_posted_.store(false, std::memory_order_relaxed);
  const auto due = std::exchange(posted_, {});
  lock.unlock();
  for (const auto& work : due) work();
}

bool TaskInbox::arm(const Connection::Waker& waker) {
  const std::lock_guard lock(mutex_);
  if (!waker_) waker_ = waker;
  return !posted_.empty();
}

// Tensors keep the inbox, which must not keep the agent's poller.
void TaskInbox::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  waker_ = {};
  posted_.clear();
}

}  // namespace tensorcall::transport::cuda
