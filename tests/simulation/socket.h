// One end of a simulated connection. It delays, reorders and holds frames as far as the contract of a
// Connection allows, and it outlives the Connection that an agent has for it.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

#include "tests/simulation/network.h"

namespace tensorcall::simulation {

class Socket {
 public:
  explicit Socket(Host& host) : host(host) {}

  std::unique_ptr<Connection> open();
  // The peer receives the frames that have left, and then learns of the end.
  void close();
  void reset();

  Host& host;
  Socket* peer = nullptr;

 private:
  class OpenSocket;

  using Bytes = std::vector<std::byte>;
  // A frame's head, and then its buffers.
  using Packet = std::vector<Bytes>;

  struct Held {
    Time until;
    Frame frame;
  };

  void transmit(const Frame& frame);
  bool has_room() const;
  bool can_flush() const;
  bool can_receive() const;
  bool has_ended() const;
  bool has_work() const { return can_flush() || can_receive() || has_ended(); }
  void signal();
  void signal_at(Time time);

  std::list<Held> held_;
  std::multimap<Time, Packet> inbox_;
  int frames_sent_ = 0;
  Time earliest_arrival_{};
  Time ends_at_ = kNever;
  bool is_closed_ = false;

  // This eventfd is readable while there is work, as a socket would be. Without it, the waker is used.
  int descriptor_ = -1;
  bool is_readable_ = false;
  Connection::Waker waker_;
};

}  // namespace tensorcall::simulation
