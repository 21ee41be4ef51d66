// Dials the members to which a control link is wanted and missing, and decides when one of them is lost. A
// link that ends proves nothing, since the network may have reset it. For the membership's thread.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <vector>

#include <tensorcall/detail/backoff.h>

#include "agents/membership/context.h"

namespace tensorcall::agents {

class FailureDetector {
 public:
  // Gets a member that was present, and the reason.
  using OnLost = std::function<void(const MemberInfo&, const std::string&)>;

  FailureDetector(const MembershipContext& context, OnLost on_lost)
      : context_(context), on_lost_(std::move(on_lost)) {}

  // `linked` has the incarnations that need no dialling, because a link to them is open, though it may not
  // serve yet. Returns when to step again.
  core::Time step(const std::vector<const MemberInfo*>& wanted, const std::multiset<std::uint64_t>& linked);
  // A step looks at every suspect, so with many of them the next should wait until then.
  core::Time rests_until() const noexcept { return rests_until_; }

 private:
  struct Suspect {
    core::Time since;
    core::Time next_dial;
    detail::Backoff backoff;
    std::optional<std::string> absence;
    int dials_under_way = 0;
  };

  bool must_wait_for(const MemberInfo& member) const;
  void note_cut_off(const MemberInfo* coordinator);
  void dial(const MemberInfo& member, Suspect& suspect, core::Time now);
  void on_dialled(std::uint64_t incarnation, std::optional<std::string> absence);
  Duration longest_pause() const noexcept;

  const MembershipContext& context_;
  const OnLost on_lost_;
  // By incarnation.
  std::map<std::uint64_t, Suspect> suspects_;
  core::Time rests_until_;
  bool is_cut_off_ = false;
};

}  // namespace tensorcall::agents
