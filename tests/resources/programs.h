// What the ranks that these tests start have in common.
#pragma once

#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include <tensorcall/tensorcall.h>

namespace tensorcall::test {

using namespace std::chrono_literals;
using Int = std::int64_t;

// A test that crashes must not leave a stopped process behind.
inline void end_with_the_test() { ::prctl(PR_SET_PDEATHSIG, SIGKILL); }

// 0 if the variable is not set.
inline Int setting(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : 0;
}

// Aborts, so that no test can take it for one of the library's errors.
inline void require(bool condition) {
  if (!condition) std::abort();
}

inline Tensor filled(Tensor tensor, int value) {
  std::ranges::fill(tensor.buffer().bytes(), static_cast<std::byte>(value));
  return tensor;
}

inline Tensor bytes_of(Int size, int value = 1) { return filled(Tensor::empty({size}, DType::uint8), value); }

// Sends tensors to a peer's "echo" in every way. A size must come a few times before it gets a slab.
inline void echo_tensors(ProcessGroupAgent& agent, const Caller& caller, int peer, Int size = 300'000) {
  for (int round = 1; round <= 4; ++round) {
    const Value expected = bytes_of(size, round);
    const auto allocated = [&] { return filled(agent.allocate({size}, DType::uint8), round); };
    require(caller.call(peer, "echo", expected) == expected);
    require(caller.call(peer, "echo", give(allocated())) == expected);
    require(caller.call(peer, "echo", share(allocated())) == expected);
  }
}

}  // namespace tensorcall::test
