#include "agents/monitoring/status_server.h"

#include <pthread.h>

#include <array>

#include <fmt/core.h>

#include "agents/membership/event_queue.h"
#include "agents/monitoring/stats_to_value.h"
#include "core/os/usage.h"
#include "serde/codec.h"
#include "serde/control/control.h"
#include "transport/cuda/nvml.h"

namespace tensorcall::agents {
namespace {

Value report_of(const detail::Group& group) {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  std::vector<Value> gpus;
  for (const transport::cuda::GpuLoad& load : transport::cuda::gpu_loads()) {
    gpus.push_back(Value::dict({{"index", load.index},
                                {"name", load.name},
                                {"percent", Value::from(load.percent)},
                                {"used_bytes", load.used_bytes},
                                {"total_bytes", load.total_bytes}}));
  }
  return Value::dict({{"host", host.data()},
                      {"pid", ::getpid()},
                      {"in_shutdown", group.is_in_shutdown()},
                      {"clock_seconds", core::seconds(core::Clock::now().time_since_epoch())},
                      {"cpu_seconds", core::cpu_seconds()},
                      {"resident_bytes", core::resident_bytes()},
                      {"gpus", Value::list(std::move(gpus))},
                      {"stats", as_value(group.stats())}});
}

std::string pickled(const Value& value) {
  serde::Preamble preamble{.kind = serde::Kind::reply};
  Frame frame;
  serde::encode({&value, 1}, {.mode = Mode::pickle}, preamble, frame);
  serde::write_preamble(preamble, frame);
  return {reinterpret_cast<const char*>(frame.head.data()), frame.head.size()};
}

std::string answer_of(const detail::Group& group) {
  wire::Report answer;
  answer.job_id = group.options().job_id;
  answer.rendezvous_file = group.options().rendezvous_file;
  for (const Member& member : group.roster().present())
    answer.members.push_back(to_wire(*group.roster().find_as_listed(member.rank)));
  answer.figures = pickled(report_of(group));
  return serde::to_thrift(answer);
}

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

// The group outlives its engine's tasks.
void answer_observer(const detail::Group& group, HandshakeResult result) {
  const auto on_message = [&group](rpc::Link& link, const std::string& /*question*/) {
    group.engine().scheduler().post_urgent(detail::make_task([&group, link = link.shared_from_this()] {
      try {
        link->send_control(answer_of(group));
      } catch (const std::exception& error) {
        link->close(error.what());
      }
    }));
  };
  group.engine()
      .add_link("an observer", -1, {.on_message = on_message})
      ->attach(std::move(result.connection), result.peer_limits);
}

std::function<void()> make_sampler(core::Tracer& tracer) { return Sampler(tracer); }

}  // namespace tensorcall::agents
