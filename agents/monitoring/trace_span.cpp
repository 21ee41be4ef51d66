#include <tensorcall/trace_span.h>

#include "agents/group.h"

namespace tensorcall {

TraceSpan::TraceSpan(const ProcessGroupAgent& agent, std::string_view name, Activity activity)
    : tracer_(detail::Group::of(agent).engine().tracer()) {
  if (!tracer_) return;
  const int category = static_cast<int>(core::Category::computing) + static_cast<int>(activity);
  tracer_->open(this, {.category = static_cast<core::Category>(category), .name = std::string(name)});
}

TraceSpan::~TraceSpan() {
  if (tracer_) tracer_->close(this);
}

}  // namespace tensorcall
