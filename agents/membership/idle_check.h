// Whether a member that is shutting down counts as idle. One thread at a time may call it.
#pragma once

#include <cstdint>
#include <optional>

#include "agents/peers/roster.h"
#include "rpc/engine.h"

namespace tensorcall::agents {

class IdleCheck {
 public:
  // A handler may be waiting for a member that has gone, and so for ever. If one has, and nobody has waited
  // for a call here for `orphan_timeout`, this member counts as idle whatever its handlers do.
  IdleCheck(rpc::Engine& engine, const Roster& roster, Duration orphan_timeout) noexcept
      : engine_(engine), roster_(roster), orphan_timeout_(orphan_timeout) {}

  // If it is idle: a number that changes whenever it has not been. This is first asked once all members are
  // in `shutdown`, and clients have been served until then.
  std::optional<std::uint64_t> activity() {
    engine_.dismiss_clients();
    const std::optional<std::uint64_t> activity = engine_.activity_if_idle();
    leaves_orphans_ = !activity && has_only_orphans();
    return leaves_orphans_ ? kOnlyOrphans : activity;
  }
  // Whether the last answer ignored handlers that still run.
  bool leaves_orphans() const noexcept { return leaves_orphans_; }

 private:
  static constexpr std::uint64_t kOnlyOrphans = ~std::uint64_t{0};
  // It takes only so many looks, since an orphan may well poll another member.
  static constexpr int kLooks = 10;

  bool has_only_orphans() {
    if (orphan_timeout_ != kNoTimeout && core::Clock::now() >= next_look_) {
      next_look_ = core::after(orphan_timeout_ / kLooks);
      quiet_looks_ = roster_.has_lost_a_member() && engine_.awaited_calls() == 0 ? quiet_looks_ + 1 : 0;
    }
    return quiet_looks_ > kLooks && engine_.awaited_calls() == 0;
  }

  rpc::Engine& engine_;
  const Roster& roster_;
  const Duration orphan_timeout_;
  core::Time next_look_;
  int quiet_looks_ = 0;
  bool leaves_orphans_ = false;
};

}  // namespace tensorcall::agents
