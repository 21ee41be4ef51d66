// What a rank has done, for check.py: one line for each event, as `TIME KIND NAME=VALUE... | TEXT`. Each goes
// to standard error in one write, so it survives SIGKILL, and lies in order with a sanitizer's report.
// Thread-safe.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <string>

#include <fmt/core.h>

namespace chaos {

using Seconds = std::chrono::duration<double>;

template <class... Args>
void note(fmt::format_string<Args...> event, Args&&... args) {
  // The same clock as Python's time.monotonic, in every process.
  const Seconds now = std::chrono::steady_clock::now().time_since_epoch();
  std::string line = fmt::format("{:.6f} {}", now.count(), fmt::format(event, std::forward<Args>(args)...));
  std::ranges::replace(line, '\n', ' ');
  line += '\n';
  if (::write(STDERR_FILENO, line.data(), line.size()) != std::ssize(line)) std::abort();
}

}  // namespace chaos
