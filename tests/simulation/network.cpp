#include "tests/simulation/network.h"

#include <thread>

#include <tensorcall/error.h>

#include "tests/simulation/socket.h"

namespace tensorcall::simulation {

void Network::partition(Ranks side, Time until) {
  side_ = side;
  heals_at_ = until;
}

void Network::reset(int one, int other) {
  const kernel::NoPreemption alone;
  for (const auto& socket : sockets_) {
    if (socket->host.rank == one && socket->peer->host.rank == other && !kernel::random().one_in(3)) {
      socket->reset();
      socket->peer->reset();
    }
  }
}

void Network::close_all_of(const Host& host) {
  const kernel::NoPreemption alone;
  for (const auto& [number, port] : ports_) {
    if (port->host == &host) ports_of_dead_.push_back(port);
  }
  std::erase_if(ports_, [&](const auto& each) { return each.second->host == &host; });
  for (const auto& socket : sockets_) {
    if (&socket->host == &host) socket->close();
  }
}

Time Network::arrival(const Host& from, const Host& to) {
  const bool crosses = ((side_ & only(from.rank)) != 0) != ((side_ & only(to.rank)) != 0);
  const Duration extra = to.rank == (from.rank + 1) % scenario.ranks ? scenario.slow_way_delay : Duration();
  const Time time = extra + std::max(kernel::now(), crosses ? heals_at_ : Time()) +
                    kernel::random().up_to(scenario.longest_delay);
  history_.on_frame(from.rank, time);
  return time;
}

class Host::OpenPort final : public Listener {
 public:
  OpenPort(Network& network, std::uint16_t number) : network_(network), number_(number) {}
  ~OpenPort() override {
    const std::shared_ptr<Network::Port> port = network_.ports_.extract(number_).mapped();
    port->is_open = false;
    while (port->is_accepting) kernel::wait(port.get(), "a listener's callback");
    port->on_accept = nullptr;
  }

  Endpoint endpoint() const override { return {"simulated", number_}; }

 private:
  Network& network_;
  const std::uint16_t number_;
};

Host::Host(Network& network, int rank) : network(network), rank(rank) {
  std::thread([this] { run_actions(); }).detach();
}

std::unique_ptr<Listener> Host::listen(const Endpoint& where, OnAccept on_accept) {
  const std::uint16_t number = where.port != 0 ? where.port : ++network.last_port_;
  if (network.ports_.contains(number)) throw Error("the port is taken");
  network.ports_[number] = std::make_shared<Network::Port>(Network::Port{this, std::move(on_accept)});
  return std::make_unique<OpenPort>(network, number);
}

void Host::connect(const Endpoint& where, OnConnect on_connect) {
  const auto port = network.ports_.find(where.port);
  run_at(network.arrival(*this, port != network.ports_.end() ? *port->second->host : *this),
         [this, number = where.port, on_connect = std::move(on_connect)] { reach(number, on_connect); });
}

void Host::reach(std::uint16_t number, const OnConnect& on_connect) {
  if (!network.ports_.contains(number)) return on_connect(nullptr, "nothing listens there");
  const std::shared_ptr<Network::Port> port = network.ports_.at(number);
  Socket& near = *network.sockets_.emplace_back(std::make_shared<Socket>(*this));
  Socket& far = *network.sockets_.emplace_back(std::make_shared<Socket>(*port->host));
  near.peer = &far;
  far.peer = &near;
  Time accepted = network.arrival(*this, *port->host);
  if (const Duration interval = network.scenario.accept_interval; interval != Duration::zero()) {
    accepted = std::max(accepted, port->next_accept);
    port->next_accept = accepted + interval;
  }
  port->host->run_at(accepted, [port, &far] {
    if (!port->is_open) return far.close();
    port->is_accepting = true;
    port->on_accept(far.open());
    port->is_accepting = false;
    kernel::wake(port.get());
  });
  on_connect(near.open(), {});
}

void Host::run_at(Time time, std::function<void()> action) {
  const auto added = actions_.emplace(time, std::move(action));
  if (added == actions_.begin()) kernel::wake(this);
}

void Host::run_actions() {
  kernel::name_thread("network");
  while (true) {
    const Time next = actions_.empty() ? kNever : actions_.begin()->first;
    if (next > kernel::now()) {
      kernel::wait(this, "the network", next);
    } else {
      actions_.extract(actions_.begin()).mapped()();
    }
  }
}

}  // namespace tensorcall::simulation
