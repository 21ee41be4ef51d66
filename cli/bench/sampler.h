// Times calls one by one and gives their percentiles. One thread at a time may use a Sampler.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <vector>

namespace tensorcall::bench {

using Seconds = std::chrono::duration<double>;

struct Latency {
  double p50_us = 0;
  double p99_us = 0;
  std::size_t calls = 0;
};

// Put `start` and `stop` around each call until `done`. The loop is the caller's, so that a library with
// callbacks can chain its calls from them.
class Sampler {
 public:
  // Warms up for a third of `duration` and then samples for all of it, or longer if that is too few calls.
  explicit Sampler(Seconds duration) : duration_(duration) {}

  void start() { started_ = Clock::now(); }

  void stop() {
    const Clock::time_point now = Clock::now();
    if (samples_.empty()) phase_began_ = started_;
    samples_.push_back(now - started_);
    if (phase_ == Phase::warm_up && lasted(now, kMinWarmUpCalls, duration_ / 3)) {
      samples_.clear();
      phase_ = Phase::sample;
    } else if (phase_ == Phase::sample && lasted(now, kMinCalls, duration_)) {
      phase_ = Phase::done;
    }
  }

  bool done() const { return phase_ == Phase::done; }

  Latency latency() {
    return {.p50_us = percentile_us(50), .p99_us = percentile_us(99), .calls = samples_.size()};
  }

 private:
  using Clock = std::chrono::steady_clock;
  enum class Phase { warm_up, sample, done };

  static constexpr std::size_t kMinWarmUpCalls = 4;
  static constexpr std::size_t kMinCalls = 7;

  bool lasted(Clock::time_point now, std::size_t calls, Seconds time) const {
    return samples_.size() >= calls && now - phase_began_ >= time;
  }

  // By nearest rank, so the figure is a call that happened.
  double percentile_us(std::size_t percent) {
    const auto nth = samples_.begin() + static_cast<std::ptrdiff_t>((samples_.size() * percent - 1) / 100);
    std::nth_element(samples_.begin(), nth, samples_.end());
    return std::chrono::duration<double, std::micro>(*nth).count();
  }

  Seconds duration_;
  Phase phase_ = Phase::warm_up;
  Clock::time_point phase_began_;
  Clock::time_point started_;
  std::vector<Clock::duration> samples_;
};

}  // namespace tensorcall::bench
