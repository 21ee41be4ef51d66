// A named stretch of the program's own time, in the agent's trace. It does nothing unless Options::trace is
// set. Make and destroy it on one thread. See docs/traces.md.
#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include <tensorcall/agent.h>
#include <tensorcall/detail/export.h>

namespace tensorcall {
namespace core {
class Tracer;
}  // namespace core

class TENSORCALL_API TraceSpan {
 public:
  // What the time counts as in `tensorcall report`.
  enum class Activity : std::uint8_t { computing, communicating, waiting };

  TraceSpan(const ProcessGroupAgent& agent, std::string_view name, Activity activity = Activity::computing);
  TraceSpan(const TraceSpan&) = delete;
  TraceSpan& operator=(const TraceSpan&) = delete;
  ~TraceSpan();

 private:
  std::shared_ptr<core::Tracer> tracer_;
};

}  // namespace tensorcall
