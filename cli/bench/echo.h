// The echo that every benchmark times, whatever carries it: the server receives some bytes and replies with
// as many from its own memory.
//
// Each request begins with a new stamp, and the reply must begin with its complement. The first and the last
// call are audits, and are not timed: both sides fill their bytes from the stamp and check all that arrive.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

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
  // It sleeps for `pause` before each call.
  explicit EchoRun(Seconds duration, Seconds pause = {}) : sampler_(duration), pause_(pause) {}

  // Writes the next request and starts the clock. Returns false once the run is over.
  bool start(ByteSpan request);
  // Stops the clock, then checks the reply. Throws std::runtime_error for a wrong one.
  void stop(ConstByteSpan reply);

  Latency latency() { return sampler_.latency(); }

 private:
  Sampler sampler_;
  Seconds pause_;
  std::uint64_t calls_ = 0;
  std::uint64_t stamp_ = 0;
  std::size_t size_ = 0;
  bool over_ = false;
};

}  // namespace tensorcall::bench
