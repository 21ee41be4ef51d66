// Who is in a group.
#pragma once

#include <cstdint>
#include <string>

namespace tensorcall {

struct Member {
  int rank = 0;
  std::string name;
  // Random, and different for each agent. A worker that is restarted has its old name and a new incarnation.
  std::uint64_t incarnation = 0;

  bool operator==(const Member&) const = default;
};

struct MemberChange {
  enum class Kind : std::uint8_t {
    joined,
    // It said so, has exited, or has been unreachable for too long. In that last case it may join again.
    left,
  };

  Kind kind = Kind::joined;
  Member member;
};

}  // namespace tensorcall
