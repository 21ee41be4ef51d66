#include "rpc/progress/thread_pool.h"

#include <exception>
#include <utility>

namespace tensorcall::rpc {

bool ThreadPool::start_thread() noexcept {
  if (threads_.size() == most_) return false;
  try {
    std::list<std::thread> one(1);
    one.front() = std::thread(make_body_(one.begin()));
    threads_.splice(threads_.end(), one);
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

// Each exiting thread joins the one before it, so that at most one is ever left over.
void ThreadPool::exit(Handle thread, Lock& lock) {
  std::list<std::thread> earlier = std::exchange(exited_, {});
  exited_.splice(exited_.end(), threads_, thread);
  thread_exited_.notify_all();
  lock.unlock();
  for (std::thread& exited : earlier) exited.join();
}

// A task that is posted while the lock is let go starts another thread.
void ThreadPool::await_exits(bool is_on_own_thread, Lock& lock) {
  while (true) {
    thread_exited_.wait(lock, [&] { return threads_.size() == (is_on_own_thread ? 1 : 0); });
    if (exited_.empty()) break;
    std::list<std::thread> exited = std::exchange(exited_, {});
    lock.unlock();
    for (std::thread& thread : exited) thread.join();
    lock.lock();
  }
  for (std::thread& own : threads_) own.detach();
}

}  // namespace tensorcall::rpc
