// The lanes of one connection, as they are agreed on, opened and closed. The end that dialled the connection
// dials them too, since it knows a way through, but only as many as the other end has offered. Thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/lanes/lane_threads.h"

namespace tensorcall::transport::lanes {

class LaneSet : public std::enable_shared_from_this<LaneSet> {
 public:
  // Gets a connection that has passed the handshake, or null.
  using OnDialled = std::function<void(std::unique_ptr<Connection>)>;

  struct Config {
    std::shared_ptr<LaneThreads> threads;
    // Otherwise only the largest frames are spread.
    bool is_between_machines = true;
    Duration timeout = kNoTimeout;
    // For the dialer: where it has dialled, and how to dial a lane, without waiting.
    Endpoint dialled;
    std::function<void(const Endpoint&, OnDialled)> dial;
    // For the acceptor: where else it listens.
    std::vector<Endpoint> further_endpoints;
  };

  explicit LaneSet(Config config) noexcept : config_(std::move(config)) {}

  // For the acceptor. A connection that was not offered is closed.
  void admit(std::unique_ptr<Connection> connection) noexcept;

  // For the connection.

  Exchange& exchange() const noexcept { return *exchange_; }
  bool is_between_machines() const noexcept { return config_.is_between_machines; }
  // Both return the note that is due to the peer, if any.
  std::optional<Frame> open();
  std::optional<Frame> on_note(const Frame& note);
  // About once a second.
  void trim(bool is_idle);

  // Whether lanes were asked for more than a moment ago, and none has come.
  bool is_refused();
  bool has_any(Lane::State at_most);
  bool has_open();
  std::vector<std::string> names();
  void wake() noexcept;
  void detach(std::uint64_t id);
  void close() noexcept;

 private:
  struct Entry {
    std::shared_ptr<Lane> lane;
    LaneThread* thread;
  };

  std::vector<Entry> entries();
  std::optional<Frame> offer();
  void dial(const Frame& offer);
  void add(std::unique_ptr<Connection> connection, std::shared_ptr<void> permit) noexcept;

  const Config config_;
  const std::shared_ptr<Exchange> exchange_ = std::make_shared<Exchange>();

  std::mutex mutex_;
  std::vector<Entry> entries_;
  // One for each lane that has been offered, and has not come.
  std::vector<std::shared_ptr<void>> offered_;
  // Unset unless it has asked or offered, and no lane has opened since.
  std::optional<int> seconds_waited_;
  int seconds_idle_ = 0;
  bool is_closed_ = false;
};

}  // namespace tensorcall::transport::lanes
