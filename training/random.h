// SplitMix64. Unlike the standard library's distributions, it gives the same numbers everywhere.
#pragma once

#include <cstdint>
#include <random>

namespace tensorcall::training {

class Random {
 public:
  // Each input has an output of its own.
  static constexpr std::uint64_t mix(std::uint64_t bits) noexcept {
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  // Each pair has a sequence of its own.
  constexpr Random(std::uint64_t seed, std::uint64_t stream) noexcept
      : state_(mix(mix(seed + kStep) + stream)) {}

  constexpr std::uint64_t next() noexcept { return mix(state_ += kStep); }

  // From 0 to `bound` - 1, each as likely.
  std::uint64_t below(std::uint64_t bound) noexcept {
    const std::uint64_t uneven = -bound % bound;
    std::uint64_t bits = next();
    while (bits < uneven) bits = next();
    return bits % bound;
  }

 private:
  static constexpr std::uint64_t kStep = 0x9e3779b97f4a7c15;

  std::uint64_t state_;
};

// One that no other process draws. It is not 0, and stays a small integer on the wire as it is counted up.
inline std::uint64_t unique_number() {
  std::random_device device;
  return std::uniform_int_distribution<std::uint64_t>(1, std::uint64_t{1} << 62)(device);
}

}  // namespace tensorcall::training
