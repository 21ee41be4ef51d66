// The threads and the descriptors that one agent's lanes share. A thread runs only while it has lanes.
// Thread-safe.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/os/system.h"
#include "transport/lanes/lane.h"

namespace tensorcall::transport::lanes {

class LaneThread {
 public:
  LaneThread() = default;
  LaneThread(const LaneThread&) = delete;
  LaneThread& operator=(const LaneThread&) = delete;
  // Its lanes must have been closed.
  ~LaneThread();

  // Throws if the process is out of threads or descriptors.
  void add(std::shared_ptr<Lane> lane);
  // Has it look at all its lanes.
  void wake() noexcept;
  std::size_t load() noexcept;

 private:
  bool update(std::vector<std::shared_ptr<Lane>>& own) noexcept;
  void run(int bell) noexcept;

  std::mutex mutex_;
  std::vector<std::shared_ptr<Lane>> lanes_;
  // An eventfd, for as long as the thread runs.
  core::Descriptor bell_;
  std::thread thread_;
};

class LaneThreads {
 public:
  LaneThreads();

  // Leave to open one lane, until it is dropped. Null if the agent has all that it may.
  std::shared_ptr<void> take_permit() const;
  LaneThread& least_busy() noexcept;

 private:
  const std::shared_ptr<std::atomic<long>> permits_;
  std::vector<LaneThread> threads_;
};

}  // namespace tensorcall::transport::lanes
