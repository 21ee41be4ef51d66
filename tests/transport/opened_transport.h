// For transports whose connections begin on TCP. It hands them out once they have moved off it, so that no
// conformance case is met by TCP alone.
#pragma once

#include "tests/transport/conformance.h"

namespace tensorcall::conformance {

inline const Subject kLoopback{.listen_host = "127.0.0.1"};

class OpenedTransport final : public Transport {
 public:
  OpenedTransport(std::shared_ptr<Transport> inner, std::function<void(const Pair&)> open)
      : inner_(std::move(inner)), open_(std::move(open)) {}

  std::string name() const override { return "opened"; }

  std::unique_ptr<Listener> listen(const Endpoint& /*where*/, OnAccept on_accept) override {
    auto listener = std::make_unique<Entrance>(std::move(on_accept));
    on_accept_ = listener->on_accept;
    return listener;
  }

  void connect(const Endpoint& /*where*/, OnConnect on_connect) override {
    const auto on_accept = on_accept_.lock();
    if (!on_accept) return on_connect(nullptr, "nothing listens");
    const Pair pair(*inner_, *inner_, kLoopback);
    open_(pair);
    (*on_accept)(std::move(pair.b->connection));
    on_connect(std::move(pair.a->connection), {});
  }

 private:
  struct Entrance final : Listener {
    explicit Entrance(OnAccept callback) : on_accept(std::make_shared<OnAccept>(std::move(callback))) {}
    Endpoint endpoint() const override { return {}; }

    const std::shared_ptr<OnAccept> on_accept;
  };

  const std::shared_ptr<Transport> inner_;
  const std::function<void(const Pair&)> open_;
  std::weak_ptr<OnAccept> on_accept_;
};

}  // namespace tensorcall::conformance
