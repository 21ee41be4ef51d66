#include "agents/monitoring/resource_sampler.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include <fmt/core.h>

#include "agents/monitoring/thread_usage.h"
#include "core/os/usage.h"
#include "transport/cuda/gpu.h"
#include "transport/cuda/nvml.h"

namespace tensorcall::agents {
namespace {

// A counter that grows, as a rate.
class Rate {
 public:
  double operator()(double total, double seconds) noexcept {
    return std::max(total - std::exchange(before_, total), 0.0) / seconds;
  }

 private:
  double before_ = 0;
};

class Sampler {
 public:
  explicit Sampler(core::Tracer& tracer) : tracer_(tracer) {
    ::pthread_getcpuclockid(::pthread_self(), &program_clock_);
  }

  void operator()() {
    const core::Time now = core::Clock::now();
    const std::optional<core::Time> before = std::exchange(last_, now);
    const auto count_rate = [&](const char* name, Rate& rate, double total) {
      const double value = rate(total, before ? core::seconds(now - *before) : 1);
      if (before) tracer_.count(name, value);
    };
    count_rate("CPU %", cpu_, 100 * core::cpu_seconds());
    count_rate("program thread CPU %", program_cpu_, 100 * core::cpu_seconds(program_clock_));
    const ThreadUsage::Sample threads = threads_.since_last();
    if (before) count_threads(threads, core::seconds(now - *before));
    count_rate("sent MB/s", sent_, megabytes(tracer_.bytes_sent));
    count_rate("received MB/s", received_, megabytes(tracer_.bytes_received));
    tracer_.count("resident MB", megabytes(core::resident_bytes()));
    tracer_.count("host to device MB", megabytes(transport::cuda::host_copies().uploaded));
    tracer_.count("device to host MB", megabytes(transport::cuda::host_copies().downloaded));
    for (const transport::cuda::GpuLoad& load : transport::cuda::gpu_loads()) {
      if (load.percent) tracer_.count(fmt::format("GPU {} %", load.index), *load.percent);
      tracer_.count(fmt::format("GPU {} memory MB", load.index), megabytes(load.used_bytes));
    }
  }

 private:
  static double megabytes(std::uint64_t bytes) noexcept { return static_cast<double>(bytes) / 1e6; }

  // A thread that has spans gets a counter of its own, which is written while it is above zero. Of the
  // others, the busiest stands for all, since the threads of a pool such as OpenMP's work side by side.
  void count_threads(const ThreadUsage::Sample& sample, double seconds) {
    const auto count = [&](int thread, double busy) {
      tracer_.record({.type = core::TraceEvent::Type::thread_counter,
                      .name = "thread busy %",
                      .id = static_cast<std::uint64_t>(thread),
                      .value = 100 * busy / seconds});
    };
    std::set<int> stopped = std::exchange(counted_threads_, {});
    double busiest = sample.of_ended_threads;
    for (const auto& [thread, busy] : sample.busy) {
      if (thread == ::syscall(SYS_gettid)) continue;
      if (thread == program_thread_ || tracer_.has_written_for(thread)) {
        count(thread, busy);
        counted_threads_.insert(thread);
        stopped.erase(thread);
      } else if (busy > busiest && !runs_only_the_library(thread)) {
        busiest = busy;
      }
    }
    for (const int thread : stopped) count(thread, 0);
    tracer_.count("other threads busy %", 100 * busiest / seconds);
  }

  // A worker runs the program's continuations, and the threads that a handler starts inherit its name.
  static bool runs_only_the_library(int thread) {
    const std::string name = core::name_of_thread(thread);
    return (name.starts_with("tc-") && name != "tc-worker") || name.starts_with("TP_");
  }

  core::Tracer& tracer_;
  const int program_thread_ = static_cast<int>(::syscall(SYS_gettid));
  ThreadUsage threads_;
  std::set<int> counted_threads_;
  clockid_t program_clock_{};
  std::optional<core::Time> last_;
  Rate cpu_, program_cpu_, sent_, received_;
};

}  // namespace

std::function<void()> make_sampler(core::Tracer& tracer) { return Sampler(tracer); }

}  // namespace tensorcall::agents
