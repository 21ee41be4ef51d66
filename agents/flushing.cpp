#include "agents/flushing.h"

#include <thread>

#include <tensorcall/detail/backoff.h>
#include <tensorcall/detail/handler.h>
#include <tensorcall/detail/internal_functions.h>

#include "core/os/interruption.h"

namespace tensorcall::agents {
namespace {

using namespace std::chrono_literals;

constexpr Duration kFlushTimeout = std::chrono::seconds(30);

// The answer proves nothing of what other threads send meanwhile.
void flush(const std::shared_ptr<rpc::Link>& link, core::Time deadline) noexcept try {
  std::uint64_t before = 0;
  link->locked([&] { before = link->outgoing().one_ways().dispatched(); });
  const auto call = link->engine().call({link}, detail::CallStyle::blocking, detail::kFlush,
                                        std::span<const Value>(), {.timeout = deadline - core::Clock::now()});
  if (call->ready() && !static_cast<rpc::Call&>(*call).find_error())
    link->locked([&] { link->outgoing().one_ways().confirm(before); });
} catch (const std::exception&) {
  // The link logs and counts the calls when it closes.
}

}  // namespace

// A serial function starts only once every earlier request of its caller has arrived.
void enable_flushing(rpc::Engine& engine) {
  engine.registry().add(detail::kFlush, detail::make_handler([] {}), {.serial = true});
}

// All links write meanwhile, so asking one after another takes no longer than the slowest does.
bool flush_sends(std::span<const std::shared_ptr<rpc::Link>> links, int own_rank) noexcept {
  const core::Time deadline = core::after(kFlushTimeout);
  const auto may_go_on = [&] { return core::Clock::now() < deadline && !core::Interruption::requested(); };
  for (const auto& link : links) {
    if (link->peer_rank() != own_rank || link->engine().scheduler().owns_current_thread()) continue;
    // These must have run, since there is nobody to run them later. They may send more.
    for (detail::Backoff backoff(100us, 20ms); link->outgoing().has_unconfirmed_sends() && may_go_on();) {
      std::this_thread::sleep_for(backoff.next());
      link->maintain();
    }
  }
  for (const auto& link : links) {
    if (link->peer_rank() != own_rank && link->outgoing().has_unconfirmed_sends() && may_go_on())
      flush(link, deadline);
  }
  return may_go_on();
}

}  // namespace tensorcall::agents
