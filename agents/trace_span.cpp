#include <tensorcall/trace_span.h>

#include "agents/group.h"

namespace tensorcall {

TraceSpan::TraceSpan(const ProcessGroupAgent& agent, std::string_view name, Activity activity)
    : tracer_(detail::Group::of(agent).engine().tracer()), activity_(activity) {
  if (!tracer_) return;
  name_ = name;
  start_ = core::Clock::now();
}

TraceSpan::~TraceSpan() {
  if (!tracer_) return;
  const auto category =
      static_cast<core::Category>(static_cast<int>(core::Category::computing) + static_cast<int>(activity_));
  tracer_->record(
      {.category = category, .name = std::move(name_), .start = start_, .end = core::Clock::now()});
}

}  // namespace tensorcall
