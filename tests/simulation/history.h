// What has happened in a run that can explain an error or a delay.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "tests/simulation/kernel.h"

namespace tensorcall::simulation {

// A set of ranks, with a bit for each.
using Ranks = std::uint32_t;
inline constexpr Ranks kAllRanks = ~Ranks{0};
constexpr Ranks only(int rank) { return Ranks{1} << rank; }

class History {
 public:
  enum class Cause : std::uint8_t { fault, leaving };

  // From now until then, the ranks of `one` may lose those of `other`, and the other way round.
  void separate(Cause cause, Ranks one, Ranks other, Time until) {
    separations_.push_back({cause, one, other, until});
  }

  // The rank has been restarted, so its absence explains nothing after that time.
  void end_absence(int rank, Time time) {
    for (Separation& each : separations_) {
      if (each.one == only(rank) && each.until == kNever) each.until = time;
    }
  }

  bool were_separated(Ranks one, Ranks other, Time since) const {
    return std::ranges::any_of(separations_, [&](const Separation& each) {
      const bool matches = ((each.one & one) != 0 && (each.other & other) != 0) ||
                           ((each.one & other) != 0 && (each.other & one) != 0);
      return matches && each.until >= since;
    });
  }

  bool has_had_faults() const {
    return std::ranges::count(separations_, Cause::fault, &Separation::cause) != 0;
  }

  // A handler works, a frame travels or a fault lasts until then.
  void busy_until(Time time) {
    idle_ += std::max(kernel::now() - busy_until_, Duration::zero());
    busy_until_ = std::max({busy_until_, kernel::now(), time});
  }

  // The sum of the times in which none of those went on anywhere. A call has no reason to wait through them.
  Duration idle_time() {
    busy_until(kernel::now());
    return idle_;
  }

  void work_for(Duration duration) {
    busy_until(kernel::now() + duration);
    kernel::sleep_for(duration);
  }

 private:
  struct Separation {
    Cause cause;
    Ranks one;
    Ranks other;
    Time until;
  };

  std::vector<Separation> separations_;
  Time busy_until_{};
  Duration idle_{};
};

}  // namespace tensorcall::simulation
