// A message whose lengths do not fit in 32 bits.

#include <algorithm>
#include <fstream>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using Huge = OnEachTransport;
RUN_ON_EACH_TRANSPORT(Huge);

constexpr Int kGiB = Int{1} << 30;

// What the machine has left, or the control group's limit if that is less.
Int available_memory() {
  std::ifstream info("/proc/meminfo");
  for (std::string word; info >> word && word != "MemAvailable:";) {
  }
  Int kibibytes = 0;
  info >> kibibytes;
  Int limit = 0;
  const bool limited = static_cast<bool>(std::ifstream("/sys/fs/cgroup/memory.max") >> limit);
  return limited ? std::min(limit, kibibytes << 10) : kibibytes << 10;
}

TEST_P(Huge, AMessageOverFourGibibytesArrives) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's shadow memory makes this too slow and too large";
#endif
  if (available_memory() < 7 * kGiB) GTEST_SKIP() << "this needs 7 GiB of free memory";
  Job job(2, GetParam());
  constexpr Int kFloats = kGiB + 5000;
  const Mapping memory(kFloats);
  const std::vector<Int> indices{0, kGiB / 2 - 1, kGiB / 2, kGiB - 1, kGiB, kFloats - 1};
  std::vector<float> marks;
  for (const Int index : indices) {
    marks.push_back(static_cast<float>(marks.size() + 1));
    memory.view().data<float>()[index] = marks.back();
  }
  const Caller patient = job.agent.with_options({.timeout = kNoTimeout});
  EXPECT_EQ(patient.call<std::vector<float>>(1, "pick", memory.view(), indices), marks);
  EXPECT_GT(job.agent.stats(1).sent.wire_bytes, 4 * kGiB);
}

}  // namespace
}  // namespace tensorcall::test
