// The echo that every benchmark times, whatever carries it: the server receives some bytes and replies with
// as many from its own memory.
//
// Each request begins with a new stamp, and the reply must begin with its complement. The first and the last
// call are audits, and are not timed: both sides fill their bytes from the stamp and check all that arrive.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <utility>

#include "cli/bench/sampler.h"

namespace tensorcall::bench {

using ByteSpan = std::span<std::byte>;
using ConstByteSpan = std::span<const std::byte>;

// Writes bytes that depend on `seed` and on their position.
void fill_pattern(ByteSpan bytes, std::uint64_t seed);
// Throws std::runtime_error unless `fill_pattern` wrote these bytes with this seed.
void check_pattern(ConstByteSpan bytes, std::uint64_t seed);

// The server's side: makes `reply` the answer to `request`. Throws std::runtime_error for a wrong request.
void answer_echo(ConstByteSpan request, ByteSpan reply);

// The client's side. One thread at a time may use it:
//
//   while (run.start(request)) run.stop(call(request));
class EchoRun {
 public:
  // `pause` runs before each call, and is not timed.
  explicit EchoRun(Seconds duration, std::function<void()> pause = {})
      : sampler_(duration), pause_(std::move(pause)) {}

  // Writes the next request and starts the clock. Returns false once the run is over.
  bool start(ByteSpan request);
  // Stops the clock, then checks the reply. Throws std::runtime_error for a wrong one.
  void stop(ConstByteSpan reply);

  Latency latency() { return sampler_.latency(); }

 private:
  Sampler sampler_;
  std::function<void()> pause_;
  std::uint64_t calls_ = 0;
  std::uint64_t stamp_ = 0;
  std::size_t size_ = 0;
  bool over_ = false;
};

using Stamp = std::array<std::byte, 8>;

// The client's side where calls are counted and not timed: what it asks, and its count of right answers. One
// thread at a time may use it.
class Meter {
 public:
  explicit Meter(std::atomic<std::uint64_t>& answered) : answered_(answered) {}

  void ask(ByteSpan request) { fill_pattern(request, 2 * asked_++); }
  // In the order of the requests. Throws std::runtime_error for a wrong reply.
  void check(ConstByteSpan reply);

 private:
  std::uint64_t asked_ = 0;
  std::atomic<std::uint64_t>& answered_;
};

}  // namespace tensorcall::bench
