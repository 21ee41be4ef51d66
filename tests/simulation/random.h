// A seeded generator whose results are the same with every standard library.
#pragma once

#include <chrono>
#include <cstdint>
#include <initializer_list>

namespace tensorcall::simulation {

// This is SplitMix64.
class Random {
 public:
  explicit constexpr Random(std::uint64_t seed = 0) noexcept : state_(seed) {}

  std::uint64_t next() noexcept {
    std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
    bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
    return bits ^ (bits >> 31);
  }

  int below(std::size_t limit) noexcept { return static_cast<int>(next() % limit); }
  bool one_in(int count) noexcept { return below(count) == 0; }

  std::chrono::nanoseconds up_to(std::chrono::nanoseconds limit) noexcept {
    return std::chrono::nanoseconds(next() % (limit.count() + 1));
  }

  template <class T>
  T pick(std::initializer_list<T> choices) noexcept {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::uint64_t state_;
};

}  // namespace tensorcall::simulation
