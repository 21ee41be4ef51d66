#include "cli/bench/work.h"

#include <ctime>
#include <thread>

#include "cli/run/system.h"

namespace tensorcall::bench {
namespace {

using std::chrono::nanoseconds;
using std::chrono::steady_clock;

nanoseconds thread_cpu_time() {
  timespec time{};
  cli::check(::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time), "clock_gettime");
  return std::chrono::seconds(time.tv_sec) + nanoseconds(time.tv_nsec);
}

// Reading CPU time is a system call, so the thread spins on the ordinary clock for whatever is still owed.
nanoseconds compute_for(Seconds time) {
  const nanoseconds began = thread_cpu_time();
  nanoseconds used{};
  for (; used < time; used = thread_cpu_time() - began) {
    const auto end = steady_clock::now() + (time - used);
    while (steady_clock::now() < end) {
    }
  }
  return used;
}

}  // namespace

void WorkAccount::perform_and_count(const Work& work) {
  const auto began = steady_clock::now();
  std::this_thread::sleep_for(work.sleep);
  if (work.compute > Seconds::zero()) computed_ns_ += compute_for(work.compute).count();
  elapsed_ns_ += nanoseconds(steady_clock::now() - began).count();
}

WorkAccount::Reading WorkAccount::read() const {
  return {steady_clock::now(), nanoseconds(elapsed_ns_.load()), nanoseconds(computed_ns_.load())};
}

Occupancy WorkAccount::since(const Reading& before) const {
  const Reading after = read();
  const Seconds window = after.at - before.at;
  return {.handlers_at_once = (after.elapsed - before.elapsed) / window,
          .handler_cores = (after.computed - before.computed) / window};
}

}  // namespace tensorcall::bench
