// A rank for corruption_test.cpp. Rank 1 calls rank 0 without end, and writes random bytes over every pair of
// rings that it shares with it. Any other only serves.

#include <sys/mman.h>
#include <sys/prctl.h>

#include <algorithm>
#include <csignal>
#include <random>
#include <thread>

#include "tests/fuzz/corruption.h"
#include "transport/shm/ring.h"

namespace tensorcall::test {
namespace {

using namespace std::chrono_literals;
using transport::Ring;

// A mapping of its own, since the agent drops its when the connection ends.
class Target {
 public:
  Target(void* rings, std::uint64_t seed)
      : rings_(static_cast<Ring*>(::mremap(rings, 0, kBytes, MREMAP_MAYMOVE))), seed_(seed), random_(seed) {}
  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;
  ~Target() { ::munmap(rings_, kBytes); }

  void* address() const { return rings_; }

  // A handshake that stalled would only be given up after many seconds, so it waits for calls.
  void strike() {
    if (volleys_ == 0 && rings_[0].released == 0 && rings_[1].released == 0) return;
    Ring& ring = rings_[random_() % 2];
    // Damage to a tensor goes unnoticed, so every seed comes to the control words in the end.
    switch (++volleys_ > kVolleysOfOneKind ? 0 : seed_ % 4) {
      case 0:
        for (auto* word : {&ring.released, &ring.reader_asleep, &ring.writer_asleep})
          scribble(word, sizeof *word);
        return scribble(&ring.salt, sizeof ring.salt);
      case 1:
        for (int i = 0; i != 1000; ++i) scribble(ring.records + random_() % Ring::kCapacity, 1);
        return;
      case 2:
        return scribble(ring.records + random_() % (Ring::kCapacity - kRun), random_() % kRun);
      default:
        return strike_headers(ring);
    }
  }

 private:
  static constexpr std::size_t kBytes = 2 * sizeof(Ring);
  static constexpr std::size_t kRun = 16 << 10;
  static constexpr int kVolleysOfOneKind = 30;

  void scribble(void* start, std::size_t size) {
    std::generate_n(static_cast<std::uint8_t*>(start), size, std::ref(random_));
  }

  // Spares the stamps, so that the reader takes the record, and finds its size, chunk or message damaged.
  void strike_headers(Ring& ring) {
    for (std::size_t at = 0; at + 128 < Ring::kCapacity; at += 64) {
      const std::uint64_t stamp = *reinterpret_cast<std::uint64_t*>(ring.records + at);
      if ((stamp ^ ring.salt) % Ring::kCapacity / 64 == at / 64)
        scribble(ring.records + at + sizeof stamp + random_() % 120, 1);
    }
  }

  Ring* const rings_;
  const std::uint64_t seed_;
  std::mt19937_64 random_;
  int volleys_ = 0;
};

[[noreturn]] void vandalise() {
  std::map<Inode, Target> targets;
  for (std::uint64_t seed = 0;; std::this_thread::sleep_for(200us)) {
    for (const auto& [inode, address] : mapped_rings())
      seed += targets.try_emplace(inode, address, seed).second;
    // This also drops a target whose rings went just before they were mapped again.
    const std::multimap<Inode, void*> mapped = mapped_rings();
    std::erase_if(targets, [&](const auto& each) {
      const auto [first, last] = mapped.equal_range(each.first);
      return std::distance(first, last) < 2 ||
             std::none_of(first, last, [&](const auto& one) { return one.second == each.second.address(); });
    });
    for (auto& [inode, target] : targets) target.strike();
  }
}

}  // namespace
}  // namespace tensorcall::test

int main() {
  namespace tc = tensorcall;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  tc::Options options = tc::Options::from_env();
  tc::test::prepare_for_damage(options);
  tc::ProcessGroupAgent agent(options);
  agent.serve("echo", [](tc::Value value) { return value; });
  agent.serve("ask back", [&](const tc::Value& value) { return agent.call<tc::Value>(0, "echo", value); });
  agent.join();
  if (agent.rank() == 1) {
    std::thread(tc::test::vandalise).detach();
    while (true) tc::test::call_in_a_burst(agent, 0);
  }
  agent.shutdown();
}
