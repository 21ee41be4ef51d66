// What has happened in a run that can explain an error or a delay.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <vector>

#include "tests/simulation/kernel.h"
#include "tests/simulation/scenario.h"

namespace tensorcall::simulation {

// A set of ranks, with a bit for each.
using Ranks = std::uint32_t;
inline constexpr Ranks kAllRanks = ~Ranks{0};
constexpr Ranks only(int rank) { return Ranks{1} << rank; }

class History {
 public:
  enum class Cause : std::uint8_t { fault, leaving };

  // From now until then, the ranks of `one` may lose those of `other`, and the other way round. If `other` is
  // all ranks, then `one` has died or left.
  void separate(Cause cause, Ranks one, Ranks other, Time until);
  // The rank has been restarted, so its absence explains nothing after that time.
  void end_absence(int rank, Time time);
  bool were_separated(Ranks one, Ranks other, Time since) const;
  // Whether the rank was gone at some moment of the span, or cut off from one of `others`.
  bool was_unreachable(int rank, Ranks others, Span span) const;
  bool has_had_faults() const;

  // Each of these says that something goes on from now until then.
  void on_fault(Time until);
  void on_frame(int sender, Time until);
  void on_work(Time until);
  // The caller sets the span's end once the rank has joined.
  Span& on_joining(int rank);
  // A rank takes no calls from a member that it has not heard of, and the news comes from a third.
  void on_hearing_of(int rank, int member);
  void block_handlers(int rank);
  // Does nothing unless they are blocked.
  void unblock_handlers(int rank);
  // For `kernel::watch_jumps`.
  void on_jump(Span jump, bool has_stalled_thread);

  // The sum of the times without a fault, a frame, work or a blocked handler anywhere. A call has no reason
  // to wait through them.
  Duration idle_time();
  // The spans that overlap `window` in which a call among those ranks may have had to wait for something
  // other than a handler's work.
  std::vector<Span> delays(Ranks ranks, Span window) const;
  // For how much of the span every thread was asleep.
  Duration sleep_within(Span span) const;

 private:
  struct Separation {
    Cause cause;
    Ranks one;
    Ranks other;
    Span span;
  };
  struct Delay {
    Ranks ranks;
    Span span;
  };

  void busy_until(Time time);

  std::vector<Separation> separations_;
  std::deque<Delay> delays_;
  // When each rank had yet to hear of each member.
  std::array<std::array<Span, kMostRanks>, kMostRanks> unheard_{};
  std::array<Span*, kMostRanks> blocked_{};
  // The spans of each of these are in order and do not overlap. The frames are by sender.
  std::array<std::vector<Span>, kMostRanks> frames_;
  std::vector<Span> stalls_;
  std::vector<Span> sleeps_;
  Time busy_until_{};
  Duration idle_{};
};

}  // namespace tensorcall::simulation
