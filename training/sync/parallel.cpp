#include "training/sync/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <vector>

namespace tensorcall::training {
namespace {

constexpr std::size_t kBytesAtOnce = 4 << 20;
constexpr std::size_t kMostThreads = 8;

std::size_t usable_cores() noexcept {
  cpu_set_t cores{};
  return ::sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : kMostThreads;
}

}  // namespace

void in_parallel(std::size_t count, std::size_t bytes,
                 const std::function<void(std::size_t, std::size_t)>& work) {
  const std::size_t ranges = bytes / kBytesAtOnce;
  if (ranges < 3) return work(0, count);
  const std::size_t step = count / ranges + 1;
  std::atomic<std::size_t> next = 0;
  const auto take_ranges = [&] {
    for (std::size_t first = 0; (first = next.fetch_add(step)) < count;)
      work(first, std::min(first + step, count));
  };
  // Each waits for its thread as it goes. One for which there is no thread runs here, and finds nothing left.
  std::vector<std::future<void>> helpers(std::min({ranges, usable_cores(), kMostThreads}) - 1);
  for (std::future<void>& helper : helpers) helper = std::async(take_ranges);
  take_ranges();
  for (std::future<void>& helper : helpers) helper.get();
}

}  // namespace tensorcall::training
