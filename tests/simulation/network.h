// The simulated network, which agents reach through the public Transport interface.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include <tensorcall/transport.h>

#include "tests/simulation/history.h"
#include "tests/simulation/scenario.h"

namespace tensorcall::simulation {

class Host;
class Socket;

class Network {
 public:
  Network(const Scenario& scenario, History& history) : scenario(scenario), history_(history) {}

  // What is sent between `side` and the other ranks arrives only after that time.
  void partition(Ranks side, Time until);
  // Ends each connection between the two ranks with a chance of two in three, and loses its frames.
  void reset(int one, int other);
  // Closes the connections and ports of a process that has died.
  void close_all_of(const Host& host);

  // When something arrives that leaves now.
  Time arrival(const Host& from, const Host& to);

  const Scenario& scenario;

 private:
  friend class Host;

  struct Port {
    Host* host;
    Transport::OnAccept on_accept;
    bool is_open = true;
    bool is_accepting = false;
    Time next_accept{};
  };

  History& history_;
  std::map<std::uint16_t, std::shared_ptr<Port>> ports_;
  // Destroying a callback would run a dead process's code, which may wait for a lock that it has died with.
  std::vector<std::shared_ptr<Port>> ports_of_dead_;
  std::uint16_t last_port_ = 0;
  std::vector<std::shared_ptr<Socket>> sockets_;
  Ranks side_ = 0;
  Time heals_at_{};
};

// One process's way into the network. It has a thread in that process for callbacks, so a frozen process gets
// none. It must last as long as the simulation.
class Host final : public Transport {
 public:
  Host(Network& network, int rank);

  std::string name() const override { return "simulated"; }
  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override;
  void connect(const Endpoint& where, OnConnect on_connect) override;

  void run_at(Time time, std::function<void()> action);

  Network& network;
  const int rank;
  // Over all its connections.
  Connection::Traffic traffic;

 private:
  class OpenPort;

  [[noreturn]] void run_actions();
  void reach(std::uint16_t number, const OnConnect& on_connect);

  std::multimap<Time, std::function<void()>> actions_;
};

}  // namespace tensorcall::simulation
