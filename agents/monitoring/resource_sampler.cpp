#include "agents/monitoring/resource_sampler.h"

#include <pthread.h>

#include <algorithm>
#include <optional>
#include <utility>

#include <fmt/core.h>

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

  core::Tracer& tracer_;
  clockid_t program_clock_{};
  std::optional<core::Time> last_;
  Rate cpu_, program_cpu_, sent_, received_;
};

}  // namespace

std::function<void()> make_sampler(core::Tracer& tracer) { return Sampler(tracer); }

}  // namespace tensorcall::agents
