#include "agents/flushing.h"

#include <tensorcall/detail/handler.h>
#include <tensorcall/detail/internal_functions.h>

#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

constexpr Duration kFlushTimeout = std::chrono::seconds(30);

}  // namespace

// A serial function starts only once every earlier request of its caller has arrived.
void enable_flushing(rpc::Engine& engine) {
  engine.registry().add(detail::kFlush, detail::make_handler([] {}), {.serial = true});
}

// All links write meanwhile, so asking one after another takes no longer than the slowest does.
bool flush_sends(std::span<const std::shared_ptr<rpc::Link>> links) noexcept {
  const core::Time deadline = core::after(kFlushTimeout);
  for (const auto& link : links) {
    const Duration left = deadline - core::Clock::now();
    if (left <= Duration::zero() || core::Interruption::requested()) break;
    if (!link->outgoing().has_unconfirmed_sends()) continue;
    try {
      const auto call = link->engine().call({link}, detail::CallStyle::blocking, detail::kFlush,
                                            std::span<const Value>(), {.timeout = left});
      if (call->ready() && !static_cast<rpc::Call&>(*call).find_error()) link->outgoing().confirm_sends();
    } catch (const std::exception&) {
      // The link logs and counts the calls when it closes.
    }
  }
  return core::Clock::now() < deadline && !core::Interruption::requested();
}

}  // namespace tensorcall::agents
