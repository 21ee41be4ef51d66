#include "agents/membership.h"

#include <thread>

#include "core/interruption.h"

namespace tensorcall::agents {

// Looking now and then keeps every trace of shutdown off the path of a call. It starts only once all ranks
// have arrived, so a server that waits in shutdown for hours does not look at all.
std::int64_t await_idle(rpc::Engine& engine, core::Time deadline) {
  using namespace std::chrono_literals;
  for (Duration pause = 100us;; pause = std::min<Duration>(2 * pause, 20ms)) {
    if (const auto activity = engine.activity_if_idle()) return static_cast<std::int64_t>(*activity);
    if (core::Clock::now() >= deadline || core::Interruption::requested())
      throw TimeoutError("shutdown timed out: this rank still has calls in flight");
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace tensorcall::agents
