// An agent's place on its metrics port. The agents of a process that name the same port share one server,
// which stops with the last of them. Any thread may create and destroy it, but not in a forked child.
#pragma once

#include "agents/group.h"

namespace tensorcall::agents {

class MetricsEndpoint {
 public:
  // Listens. Throws JoinError if the port cannot be had.
  explicit MetricsEndpoint(const detail::Group& group);
  MetricsEndpoint(const MetricsEndpoint&) = delete;
  MetricsEndpoint& operator=(const MetricsEndpoint&) = delete;
  // Waits for a scrape that is reading the agent.
  ~MetricsEndpoint();

  // Once the agent has joined. From then on, scrapes show it.
  void publish();

 private:
  class Port;
  struct Ports;

  static Ports& ports();

  const detail::Group& group_;
  std::shared_ptr<Port> port_;
};

}  // namespace tensorcall::agents
