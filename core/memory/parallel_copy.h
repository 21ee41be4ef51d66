// Shares a large copy with a second thread, since one core cannot saturate the memory bus. That thread starts
// when it is needed, and exits when it is not. Thread-safe.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <thread>

#include "core/os/clock.h"

namespace tensorcall::core {

struct Copy {
  const std::byte* from;
  std::byte* to;
  std::size_t size;
};

class ParallelCopier {
 public:
  // The largest copy that `run` should be given: it may wait for the second thread to finish one.
  static constexpr std::size_t kPiece = std::size_t{64} << 10;

  ParallelCopier() = default;
  ParallelCopier(const ParallelCopier&) = delete;
  ParallelCopier& operator=(const ParallelCopier&) = delete;
  ~ParallelCopier();

  // Copies around the cache, and returns when nothing touches the memory any more. It never waits for the
  // second thread to begin.
  void run(std::span<const Copy> pieces) noexcept;

 private:
  enum State : std::uint32_t { absent, awake, asleep, stopping };

  void wake_helper() noexcept;
  bool copy_one() noexcept;
  void await_pieces() noexcept;
  void run_helper() noexcept;
  bool sleep_until_needed() noexcept;

  // Set by the one caller that has the second thread. Acquire and release: it guards the three that follow.
  std::atomic<bool> taken_{false};
  std::thread thread_;
  Time alone_until_;
  const Copy* pieces_ = nullptr;

  // Sequentially consistent: either the thread sees new pieces before it sleeps, or the caller sees it
  // asleep.
  std::atomic<std::uint32_t> state_{absent};
  std::atomic<std::uint32_t> unclaimed_{0};
  std::atomic<std::uint32_t> unfinished_{0};
  std::atomic<bool> awaited_{false};
};

}  // namespace tensorcall::core
