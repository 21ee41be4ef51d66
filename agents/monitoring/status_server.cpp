#include "agents/monitoring/status_server.h"

#include <unistd.h>

#include <array>

#include <fmt/core.h>

#include "agents/membership/event_queue.h"
#include "agents/monitoring/stats_to_value.h"
#include "agents/monitoring/status_waits.h"
#include "core/os/usage.h"
#include "serde/codec.h"
#include "serde/control/control.h"
#include "transport/cuda/nvml.h"

namespace tensorcall::agents {
namespace {

Value report_of(const detail::Group& group, bool with_stacks) {
  // This may take a while, and the figures belong with the time that follows.
  const Value waits = waits_of(group, with_stacks);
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
                      {"in_shutdown", group.engine().is_in_shutdown()},
                      {"clock_seconds", core::seconds(core::Clock::now().time_since_epoch())},
                      {"cpu_seconds", core::cpu_seconds()},
                      {"resident_bytes", core::resident_bytes()},
                      {"gpus", Value::list(std::move(gpus))},
                      {"stats", as_value(group.stats())},
                      {"waits", waits}});
}

std::string pickled(const Value& value) {
  serde::Preamble preamble{.kind = serde::Kind::reply};
  Frame frame;
  serde::encode({&value, 1}, {.mode = Mode::pickle}, preamble, frame);
  serde::write_preamble(preamble, frame);
  return {reinterpret_cast<const char*>(frame.head.data()), frame.head.size()};
}

std::string answer_of(const detail::Group& group, const std::string& question) {
  wire::Report answer;
  answer.job_id = group.options().job_id;
  answer.rendezvous_file = group.options().rendezvous_file;
  for (const Member& member : group.roster().present())
    answer.members.push_back(to_wire(*group.roster().find_as_listed(member.rank)));
  answer.group = group.options().group;
  if (question == kAskForFigures || question == kAskForStacks)
    answer.figures = pickled(report_of(group, question == kAskForStacks));
  return serde::to_thrift(answer);
}

}  // namespace

// The group outlives its engine's tasks.
void answer_observer(const detail::Group& group, HandshakeResult result) {
  const auto on_message = [&group](rpc::Link& link, const std::string& question) {
    group.engine().scheduler().post_urgent(
        detail::make_task([&group, link = link.shared_from_this(), question] {
          try {
            link->send_control(answer_of(group, question));
          } catch (const std::exception& error) {
            link->close(error.what());
          }
        }));
  };
  group.engine()
      .add_link("an observer", -1, {.on_message = on_message})
      ->attach(std::move(result.connection), result.peer_limits);
}

}  // namespace tensorcall::agents
