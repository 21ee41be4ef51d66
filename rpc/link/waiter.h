// One wait of one thread for something that comes over a link. The thread owns the connection meanwhile: it
// spins on it, and then blocks on it, so that the reply wakes this thread and no other. If other
// traffic comes, it leaves the connection to the workers.
#pragma once

#include <cstdint>

#include "rpc/link/ownership.h"

namespace tensorcall::rpc {

class Link;

class Waiter {
 public:
  // `result` must be one that is finished under the link's lock.
  Waiter(Link& link, detail::Pending& result) noexcept
      : link_(link), result_(result), caller_{result, sleep_} {}
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

  // Under the link's lock.
  void begin() noexcept;
  // Follows that, without the lock. Returns whether the result is ready. A core::Interruption ends it too.
  bool wait(Duration timeout) noexcept;

 private:
  enum class Next : std::uint8_t { spin, block, sleep, end };

  Next spin() noexcept;
  Next poll(Pollable::Found& found);
  Next end();
  [[gnu::noinline]] Next block() noexcept;
  Next prepare_to_block();
  Next on_unblocked(bool is_ready);

  Link& link_;
  detail::Pending& result_;
  ConnectionSleep sleep_;
  Ownership::Caller caller_;
  Duration budget_{};
  bool has_slept_ = false;
  core::Time now_;
  core::Time deadline_;
};

}  // namespace tensorcall::rpc
