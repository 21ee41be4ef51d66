// What corruption_test.cpp and vandal.cpp both need: to find their rings, and to keep them busy.
#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include <tensorcall/tensorcall.h>

namespace tensorcall::test {

using Inode = unsigned long;

// Each shared-memory connection has one file. This leaves out the spare mapping that is kept for a fork.
inline std::multimap<Inode, void*> mapped_rings() {
  std::multimap<Inode, void*> rings;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    void* start = nullptr;
    Inode inode = 0;
    if (line.find("memfd:tensorcall-rings") != std::string::npos &&
        std::sscanf(line.c_str(), "%p-%*x rw-s %*x %*s %lu", &start, &inode) == 2) {
      rings.emplace(inode, start);
    }
  }
  return rings;
}

inline void prepare_for_damage(Options& options) {
  // A damaged length that is within the limit is allocated.
  options.limits.max_message_bytes = 16 << 20;
  options.log_level = LogLevel::error;
}

// Calls "echo" with small and large messages in every mode. Returns the text of each PeerLostError. Throws
// if a call does not end, or ends with anything but a result or an Error.
inline std::string call_in_a_burst(ProcessGroupAgent& agent, int rank) {
  using namespace std::chrono_literals;
  static const std::vector<float> kFloats(1 << 15);
  const auto tensor = [](int size) { return Tensor::view(kFloats.data(), {size}); };
  const std::vector<Value> messages = {
      Bytes("payload"), Value::tuple({1, "two", Value::dict({{3.0, tensor(4)}})}), tensor(3000),
      Value::dict({{"weight", tensor(2000)}, {"bias", tensor(10)}}), tensor(1 << 15)};
  std::vector<Future<Value>> replies;
  replies.reserve(8 * messages.size());
  for (std::size_t i = 0; i != 8 * messages.size(); ++i) {
    replies.push_back(agent.with_options({.timeout = 100ms})
                          .call_async<Value>(rank, "echo", messages[i % messages.size()]));
  }
  std::string losses;
  for (Future<Value>& reply : replies) {
    if (!reply.wait(30s)) throw std::runtime_error("a call outlived its deadline");
    try {
      reply.get();
    } catch (const PeerLostError& error) {
      losses += error.what();
    } catch (const Error&) {
    }
  }
  return losses;
}

}  // namespace tensorcall::test
