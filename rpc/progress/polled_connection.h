// A connection, tied to the poller that wakes a worker for it. Calls must not overlap.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include <tensorcall/transport.h>

#include "rpc/progress/poller.h"
#include "transport/bulk/bulk_routes.h"

namespace tensorcall::rpc {

class PolledConnection {
 public:
  PolledConnection(const std::shared_ptr<Poller>& poller, std::weak_ptr<Pollable> source,
                   std::unique_ptr<Connection> connection, transport::BulkRoutes routes = {});
  PolledConnection(const PolledConnection&) = delete;
  PolledConnection& operator=(const PolledConnection&) = delete;
  ~PolledConnection() { release(); }

  Connection* operator->() const noexcept { return connection_.get(); }
  // In place of the connection's own, since a frame may need a bulk path that is not open yet.
  bool send(Frame& frame, bool more) { return routes_.send(connection_, frame, more); }
  Connection::Step receive(Frame& frame, const Intake& intake) {
    return routes_.receive(connection_, frame, intake);
  }

  void arm();
  // These four are for ConnectionSleep. Without a wake word, the descriptor then wakes no worker.
  Connection::Wakeup arm_for_sleeper();
  const Connection::WakeWord& wake_word() const noexcept { return wake_word_; }
  // Odd, and so never zero.
  std::uint32_t next_sleep() noexcept { return last_sleep_ += 2; }
  const std::shared_ptr<Poller>& poller() const noexcept { return poller_; }

  void disarm() {
    if (!std::exchange(is_disarmed_, true)) apply(connection_->disarm());
  }
  // Comes before the polling that has this cause.
  void on_wakeup(Pollable::Cause cause);
  // A descriptor in the epoll set slows each arrival, even with no events asked for. Taking it out costs more
  // than that, so it goes only once frames keep coming while it is disarmed.
  void on_frame() {
    if (events_ == 0 && is_disarmed_ && descriptor_ >= 0 && ++frames_while_disarmed_ == kFramesUntilUnlisted)
      unlist();
  }
  void add_to_tick() { poller_->add_to_tick(token_); }
  // Unties the connection. Nothing else may be called afterwards.
  std::unique_ptr<Connection> release() noexcept;

 private:
  static constexpr int kFramesUntilUnlisted = 16;

  [[gnu::noinline]] void apply(const Connection::Wakeup& wakeup);
  [[gnu::noinline]] void unlist() noexcept;

  std::shared_ptr<Poller> poller_;
  const Poller::Token token_;
  const Connection::Waker waker_;
  // The transport's own, until a bulk path is opened on it.
  std::unique_ptr<Connection> connection_;
  transport::BulkRoutes routes_;
  const Connection::WakeWord wake_word_ = connection_->wake_word();
  std::uint32_t last_sleep_ = 1;
  bool is_disarmed_ = false;
  // As the epoll set has them.
  int descriptor_ = -1;
  std::uint32_t events_ = 0;
  // An event has been reported since they were last looked at.
  bool has_used_edge_ = false;
  bool has_hung_up_ = false;
  int frames_while_disarmed_ = 0;
};

}  // namespace tensorcall::rpc
