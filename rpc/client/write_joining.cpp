#include "rpc/client/write_joining.h"

#include <algorithm>

#include "rpc/engine.h"

namespace tensorcall::rpc {

// A request waits for others only while the peer has more to do than is held back, and a thread is about to
// poll: a caller with a lease, or a worker that drains its queue.
bool WriteJoining::may_join(Link& link, std::size_t calls_in_flight) const noexcept {
  constexpr std::size_t kFewestAhead = 4;
  if (calls_in_flight < unflushed_ + std::max(unflushed_ + 1, kFewestAhead)) return false;
  const Scheduler& scheduler = link.engine().scheduler();
  return (link.ownership().is_leased() && caller_waits_promptly_) ||
         (link.ownership().has_worker() && scheduler.has_runnable() && scheduler.owns_current_thread());
}

}  // namespace tensorcall::rpc
