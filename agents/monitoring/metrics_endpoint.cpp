#include "agents/monitoring/metrics_endpoint.h"

#include <algorithm>

#include <fmt/core.h>

#include "agents/monitoring/metrics_page.h"
#include "agents/monitoring/metrics_server.h"
#include "core/trace/text.h"

namespace tensorcall::agents {

class MetricsEndpoint::Port {
 public:
  explicit Port(const Endpoint& where)
      : server_(where, [this] {
          const std::lock_guard lock(mutex_);
          return metrics_page(agents_);
        }) {}

  // Prometheus would keep only one of two series with the same labels.
  void add(const detail::Group& group) {
    const std::lock_guard lock(mutex_);
    std::string labels = labels_of(group, group.options().name);
    for (int copy = 2; std::ranges::count(agents_, labels, &LabelledAgent::labels) != 0; ++copy)
      labels = labels_of(group, fmt::format("{} ({})", group.options().name, copy));
    agents_.push_back({&group, std::move(labels)});
  }

  void remove(const detail::Group& group) {
    const std::lock_guard lock(mutex_);
    std::erase_if(agents_, [&](const LabelledAgent& each) { return each.group == &group; });
  }

 private:
  std::mutex mutex_;
  std::vector<LabelledAgent> agents_;
  // Last, so that its thread ends first.
  MetricsServer server_;
};

struct MetricsEndpoint::Ports {
  const core::Lineage lineage;
  // Held while a server starts or stops, so that the next agent finds its port either served or free.
  std::mutex mutex;
  std::map<std::pair<std::string, int>, std::weak_ptr<Port>> open;
};

// A forked child starts anew, since its parent's may be locked. None is destroyed: an agent may end late.
MetricsEndpoint::Ports& MetricsEndpoint::ports() {
  static constinit std::atomic<Ports*> current{nullptr};
  Ports* known = current.load();
  if (known != nullptr && !known->lineage.forked()) return *known;
  auto fresh = std::make_unique<Ports>();
  return current.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

MetricsEndpoint::MetricsEndpoint(const detail::Group& group) : group_(group) {
  const Options& options = group.options();
  const std::lock_guard lock(ports().mutex);
  std::erase_if(ports().open, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<Port>& open = ports().open[{options.metrics_host, options.metrics_port}];
  port_ = open.lock();
  if (port_) return;
  try {
    open = port_ = std::make_shared<Port>(
        Endpoint{options.metrics_host, static_cast<std::uint16_t>(options.metrics_port)});
  } catch (const Error& error) {
    throw JoinError(fmt::format(
        "{} cannot serve its metrics: {}. Each process needs a free port of its own, which is metrics_port, "
        "or else TENSORCALL_METRICS_PORT plus the launcher's local rank. Choose another, or set LOCAL_RANK "
        "for ranks that you start yourself",
        core::escaped_name(options.name), error.what()));
  }
}

MetricsEndpoint::~MetricsEndpoint() {
  port_->remove(group_);
  const std::lock_guard lock(ports().mutex);
  port_.reset();
}

void MetricsEndpoint::publish() { port_->add(group_); }

}  // namespace tensorcall::agents
