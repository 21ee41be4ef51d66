// A worker that a thread of its own is making, since that can take longer than a connection may block.
#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <string>

#include <tensorcall/transport.h>

#include "transport/ucx/worker.h"

namespace tensorcall::transport::ucx {

class PendingWorker {
 public:
  // The destructor waits for the thread.
  PendingWorker(const std::string& local_host, int epoll)
      : thread_(std::async(std::launch::async, [this, local_host, epoll] {
          making_(local_host, epoll);
          const std::lock_guard lock(mutex_);
          if (waker_) waker_();
        })) {}

  bool is_ready() const { return worker_.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }
  // It is called when the worker is ready, unless that has happened.
  void set_waker(const Connection::Waker& waker) {
    const std::lock_guard lock(mutex_);
    waker_ = waker;
  }
  // Throws Error if it could not be made.
  std::unique_ptr<Worker> take() { return worker_.get(); }

 private:
  std::packaged_task<std::unique_ptr<Worker>(const std::string&, int)> making_{
      [](const std::string& local_host, int epoll) { return std::make_unique<Worker>(local_host, epoll); }};
  std::future<std::unique_ptr<Worker>> worker_ = making_.get_future();
  std::mutex mutex_;
  Connection::Waker waker_;
  std::future<void> thread_;
};

}  // namespace tensorcall::transport::ucx
