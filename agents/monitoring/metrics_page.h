// Agents' statistics in Prometheus's text format, version 0.0.4. docs/metrics.md lists the metrics. Any
// thread may call these, once the agents have joined.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "agents/group.h"

namespace tensorcall::agents {

struct LabelledAgent {
  const detail::Group* group;
  std::string labels;
};

// The labels that all of an agent's series have.
std::string labels_of(const detail::Group& group, std::string_view name);

// No label names a peer, so the page does not grow with the group.
std::string metrics_page(std::span<const LabelledAgent> agents);

}  // namespace tensorcall::agents
