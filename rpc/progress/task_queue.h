// A first-in, first-out list of tasks that allocates nothing. Not thread-safe.
#pragma once

#include <cstddef>
#include <memory>

#include <tensorcall/detail/pending.h>

namespace tensorcall::rpc {

using detail::Task;

// A task that `only_posts_others`, and so runs wherever it becomes due.
template <class F>
std::unique_ptr<Task> make_trigger(F function) {
  struct Trigger final : Task {
    explicit Trigger(F&& f) : function(std::move(f)) {}
    bool only_posts_others() const noexcept override { return true; }
    void run() noexcept override { function(); }
    F function;
  };
  return std::make_unique<Trigger>(std::move(function));
}

class TaskQueue {
 public:
  TaskQueue() = default;
  TaskQueue(const TaskQueue&) = delete;
  TaskQueue& operator=(const TaskQueue&) = delete;
  ~TaskQueue() {
    while (!empty()) pop();
  }

  bool empty() const noexcept { return size_ == 0; }
  std::size_t size() const noexcept { return size_; }

  void push(std::unique_ptr<Task> task) noexcept {
    Task*& slot = size_++ == 0 ? first_ : last_->next;
    slot = last_ = task.release();
  }

  // Moves all of the other's to the front.
  void prepend(TaskQueue& earlier) noexcept {
    if (earlier.empty()) return;
    if (empty()) last_ = earlier.last_;
    earlier.last_->next = std::exchange(first_, earlier.first_);
    size_ += std::exchange(earlier.size_, 0);
  }

  // The queue must not be empty for these two.
  const Task& front() const noexcept { return *first_; }
  std::unique_ptr<Task> pop() noexcept {
    --size_;
    return std::unique_ptr<Task>(std::exchange(first_, first_->next));
  }

 private:
  Task* first_ = nullptr;
  Task* last_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace tensorcall::rpc
