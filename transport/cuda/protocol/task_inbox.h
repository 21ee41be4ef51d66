// Work for a connection from other threads. Any may post; the rest is for the connection.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <vector>

#include <tensorcall/detail/lineage.h>
#include <tensorcall/transport.h>

namespace tensorcall::transport::cuda {

class TaskInbox {
 public:
  // The connection runs it in its next `flush`, or never if it has gone.
  void post(std::function<void()> work);

  void run_posted();
  // Returns true if there is work. Otherwise `waker` is called when there is.
  bool arm(const Connection::Waker& waker);
  void close();

 private:
  const detail::Lineage lineage_;
  std::mutex mutex_;
  std::vector<std::function<void()>> posted_;
  // Relaxed: it only saves `run_posted` the lock.
  std::atomic<bool> has_posted_{false};
  Connection::Waker waker_;
  bool closed_ = false;
};

}  // namespace tensorcall::transport::cuda
