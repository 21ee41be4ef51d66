// Who is or was in the group, and where each of them listens. Thread-safe, with one writer.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <tensorcall/member.h>
#include <tensorcall/transport.h>

#include "core/trace/logger.h"
#include "rpc/server/registry.h"

namespace tensorcall::agents {

// As in control.thrift.
enum class MemberState : std::uint8_t { present, lost, left };

struct MemberInfo : Member {
  bool is_present() const noexcept { return state == MemberState::present; }
  bool can_be_dialled() const noexcept { return !endpoints.empty() && !behind_nat; }
  // The same with `host` for each that is empty.
  MemberInfo with_hosts(const std::string& host) const;

  // By transport. An empty host means rank 0's machine, for which each member has an address of its own.
  std::map<std::string, Endpoint> endpoints;
  MemberState state = MemberState::present;
  bool behind_nat = false;
};

class Roster {
 public:
  using Watcher = std::function<void(const MemberChange&)>;

  Roster(rpc::Scheduler& scheduler, const core::Logger& logger) : scheduler_(scheduler), logger_(logger) {}

  // For the writer, which needs no lock to read.

  const std::map<int, MemberInfo>& all() const noexcept { return infos_; }
  // Both are null if there is none.
  const MemberInfo* at(int rank) const noexcept;
  const MemberInfo* with_incarnation(std::uint64_t incarnation) const noexcept;
  // The ranks whose members are lost or have left.
  const std::set<int>& absent() const noexcept { return absent_; }
  // A hash of the ranks and their incarnations. Two rosters with the same one differ at most in their states.
  std::uint64_t digest() const noexcept { return digest_; }
  // Counts the calls of `set`.
  std::uint64_t version() const noexcept { return version_; }
  // Replaces the entry of its rank, and takes its name from any other. Neither watchers nor `present` show
  // that until `prepare` has returned, since whoever sees a member may call it.
  void set(MemberInfo info, const std::function<void()>& prepare);
  // This member's address for rank 0's machine. Endpoints that stood for its old address keep that.
  void set_home(const std::string& host);
  // While this member is cut off from its group, it has no members. Watchers hear that it has left, and then
  // that the others have.
  void set_cut_off(bool is_cut_off, int own_rank);
  // Watchers hear nothing before this.
  void begin_announcing();

  // For any thread.

  // With no host empty.
  std::optional<MemberInfo> find(int rank) const;
  // With an empty host for rank 0's machine, for one who has another address for that.
  std::optional<MemberInfo> find_as_listed(int rank) const;
  std::optional<int> rank_named(std::string_view name) const;
  std::optional<int> rank_of_incarnation(std::uint64_t incarnation) const;
  std::optional<MemberState> state_of(std::uint64_t incarnation) const;
  // Whether any has left or been lost since this one joined, even if it is back.
  bool has_lost_a_member() const noexcept { return has_lost_a_member_; }
  std::vector<Member> present() const;
  // As the program sees them: those who are present, or none while this member is cut off.
  std::vector<Member> members() const;
  // It hears that those who are present have joined, and then of each change. Watchers run as handlers do,
  // but one at a time and in order.
  void watch(Watcher watcher);

 private:
  using Watchers = std::vector<std::shared_ptr<const Watcher>>;

  void announce(const Watchers& watchers, MemberChange::Kind kind, const Member& member);
  void announce_present(const Watchers& watchers);

  rpc::Scheduler& scheduler_;
  const core::Logger& logger_;

  mutable std::mutex mutex_;
  std::map<int, MemberInfo> infos_;
  std::map<std::string, int, std::less<>> by_name_;
  std::unordered_map<std::uint64_t, int> by_incarnation_;
  std::set<int> absent_;
  std::uint64_t digest_ = 0;
  std::uint64_t version_ = 0;
  std::string home_;
  std::atomic<bool> has_lost_a_member_{false};

  // Held around each change. Once the agent has stopped, a watcher runs under it.
  mutable std::recursive_mutex announcing_mutex_;
  bool is_announcing_ = false;
  bool is_cut_off_ = false;
  Watchers watchers_;
  const std::shared_ptr<rpc::Strand> strand_ = std::make_shared<rpc::Strand>();
};

}  // namespace tensorcall::agents
