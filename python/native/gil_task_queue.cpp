#include "python/native/gil_task_queue.h"

#include "core/os/fork.h"

namespace tensorcall::python {

bool GilTaskQueue::run_on_current_thread() const noexcept {
  const auto scheduler = scheduler_.lock();
  return scheduler && scheduler->owns_current_thread();
}

void GilTaskQueue::post(std::unique_ptr<detail::Task> task) noexcept {
  const auto scheduler = scheduler_.lock();
  if (!scheduler) return task->run();
  std::unique_lock lock(mutex_);
  waiting_.push(std::move(task));
  if (std::exchange(is_running_, true)) return;
  lock.unlock();
  scheduler->post_urgent(detail::make_task([self = shared_from_this()] { self->run_all(); }));
}

void GilTaskQueue::run_all() noexcept {
  const core::Lineage lineage;
  while (!lineage.forked()) {
    std::unique_lock lock(mutex_);
    is_running_ = !waiting_.empty();
    if (!is_running_) return;
    const std::unique_ptr<detail::Task> task = waiting_.pop();
    lock.unlock();
    task->run();
  }
}

}  // namespace tensorcall::python
