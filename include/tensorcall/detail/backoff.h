// Exponential back-off: the pauses between the tries of something that may take a while to succeed. Not
// thread-safe.
#pragma once

#include <cstdint>

#include <tensorcall/options.h>

namespace tensorcall::detail {

class Backoff {
 public:
  enum class Growth : std::uint8_t { doubling, by_half };

  constexpr Backoff(Duration first, Duration longest, Growth growth = Growth::doubling) noexcept
      : pause_(first), longest_(longest), growth_(growth) {}

  constexpr Duration pause() const noexcept { return pause_; }

  // Returns the pause, and lengthens the one after it.
  constexpr Duration next() noexcept {
    const Duration pause = pause_;
    grow_within(longest_);
    return pause;
  }

  // Like `next`, but `random` picks between half of the pause and all of it, so that those who failed at the
  // same moment do not all try again at the same moment.
  constexpr Duration next_jittered(std::uint64_t random) noexcept {
    const Duration pause = next();
    const auto choices = static_cast<std::uint64_t>((pause - pause / 2).count()) + 1;
    return pause / 2 + Duration(static_cast<Duration::rep>(random % choices));
  }

  // Lengthens the pause, for a caller whose limit changes from one try to the next.
  constexpr void grow_within(Duration longest) noexcept {
    const Duration step = growth_ == Growth::doubling ? pause_ : pause_ / 2;
    pause_ = step > longest - pause_ ? longest : pause_ + step;
  }

 private:
  Duration pause_;
  Duration longest_;
  Growth growth_;
};

}  // namespace tensorcall::detail
