// The shutdown of a group with a fixed size. Once every member has arrived, the coordinator asks each to
// answer when it is idle. One such round proves nothing, as a call may be on its way from a rank that answers
// late to one that answered early. Two with the same activity prove that all were idle at once, between them.
// For the membership's thread.
#pragma once

#include <map>
#include <optional>
#include <string>

#include <tensorcall/detail/backoff.h>

#include "agents/membership/coordinator.h"
#include "agents/membership/follower.h"
#include "agents/membership/idle_check.h"

namespace tensorcall::agents {

class ShutdownProtocol {
 public:
  ShutdownProtocol(const MembershipContext& context, const Coordinator& coordinator,
                   const Follower& follower) noexcept
      : context_(context), coordinator_(coordinator), follower_(follower) {}

  // The check must last until the membership's thread has stopped.
  void arrive(IdleCheck& check) noexcept { idle_check_ = &check; }
  void on_round(std::int64_t number);
  void on_quiet(const LinkPtr& link, const wire::Quiet& quiet);

  // Returns when to step again.
  core::Time step();
  // On the coordinator: the group may end.
  bool are_over() const noexcept { return are_over_; }
  // What the shutdown still waits for.
  std::string describe_delay() const;

 private:
  static constexpr detail::Backoff kIdleCheckBackoff{std::chrono::microseconds(100),
                                                     std::chrono::milliseconds(20)};

  bool is_awaited(const MemberInfo& member) const;
  bool have_all_arrived();
  void coordinate();
  void begin_round();
  void answer_if_idle();

  const MembershipContext& context_;
  const Coordinator& coordinator_;
  const Follower& follower_;
  // Null until this member has arrived.
  IdleCheck* idle_check_ = nullptr;

  // The round that this member has yet to answer. Looking now and then keeps every trace of shutdown off the
  // path of a call, and a server that waits in shutdown for hours does not look at all.
  std::optional<std::int64_t> unanswered_;
  LinkPtr asked_over_;
  core::Time next_look_;
  detail::Backoff backoff_ = kIdleCheckBackoff;

  // On the coordinator. Rounds start over if its generation changes.
  std::optional<std::uint64_t> generation_;
  int last_awaited_ = 0;
  std::int64_t round_ = 0;
  std::map<int, std::int64_t> activity_;
  std::map<int, std::int64_t> before_;
  bool are_over_ = false;
};

}  // namespace tensorcall::agents
