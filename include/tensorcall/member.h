// Who is in a group.
#pragma once

#include <cstdint>
#include <string>

namespace tensorcall {

struct Member {
  int rank = 0;
  std::string name;
  // A random number that differs for each agent. A restarted worker has its old name and a new incarnation.
  std::uint64_t incarnation = 0;

  bool operator==(const Member&) const = default;
};

// What a `watch_members` callback gets when a member joins or leaves.
struct MemberChange {
  enum class Kind : std::uint8_t {
    joined,
    // The member said so, has exited, or has been unreachable for too long. In the last case it may return.
    left,
  };

  Kind kind = Kind::joined;
  Member member;
};

}  // namespace tensorcall
