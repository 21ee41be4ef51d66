// What this process takes of the machine. Any thread may ask.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <ctime>
#include <fstream>
#include <string>

namespace tensorcall::core {

// 0 for the clock of a thread that has ended.
inline double cpu_seconds(clockid_t clock = CLOCK_PROCESS_CPUTIME_ID) noexcept {
  timespec time{};
  ::clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

inline std::uint64_t resident_bytes() {
  std::uint64_t mapped = 0;
  std::uint64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return resident * ::getpagesize();
}

// Empty once it has ended.
inline std::string name_of_thread(int thread) {
  std::string name;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/comm"), name);
  return name;
}

}  // namespace tensorcall::core
