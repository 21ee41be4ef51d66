// A small HTTP server that answers `GET /metrics`, once on each connection. It has a thread of its own, and
// bounds its connections, their memory and their time. Any thread but that one may create and destroy it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include <tensorcall/transport.h>

#include "core/os/event_loop.h"
#include "core/os/system.h"

namespace tensorcall::agents {

class MetricsServer {
 public:
  // `make_page` runs on the server's thread. Throws Error if it cannot listen there.
  MetricsServer(const Endpoint& where, std::function<std::string()> make_page);
  ~MetricsServer();

 private:
  struct Client {
    core::Descriptor socket;
    std::string request;
    std::size_t received = 0;
    bool is_answered = false;
    // Empty once it has been sent.
    std::string response;
    std::size_t sent = 0;
    core::EventLoop::Id watch = 0;
    core::EventLoop::Id deadline = 0;
  };

  // The rest runs on the loop's thread.
  void accept(core::Descriptor socket);
  void expect(std::uint64_t id, core::EventLoop::Event event);
  void receive(std::uint64_t id);
  void respond(std::uint64_t id, std::string response);
  void send(std::uint64_t id);
  void drop(std::uint64_t id);
  std::string response_to(std::string_view request) const;

  const std::function<std::string()> make_page_;
  // The oldest comes first.
  std::map<std::uint64_t, Client> clients_;
  std::uint64_t last_id_ = 0;
  core::EventLoop loop_;
  std::unique_ptr<Listener> listener_;
};

}  // namespace tensorcall::agents
