// Limits how many connections may be unauthenticated at once, and for how long. Thread-safe.
#pragma once

#include <cstddef>
#include <deque>
#include <limits>
#include <memory>
#include <mutex>
#include <string>

#include "core/os/event_loop.h"
#include "rpc/progress/poller.h"

namespace tensorcall::agents {

class HandshakeLimiter final : public rpc::Pollable, public std::enable_shared_from_this<HandshakeLimiter> {
 public:
  // It counts until it is destroyed.
  class PendingHandshake {
   public:
    virtual ~PendingHandshake() = default;
    // Whether the peer has sent one whole, valid message. This takes no lock.
    virtual bool has_spoken() const noexcept = 0;
    virtual void reject(const char* reason) = 0;
  };

  // Time in which this process is frozen, or is behind with its connections, does not count.
  struct Rules {
    // For a peer that has not spoken.
    Duration silence_timeout;
    Duration timeout;
    std::size_t capacity = std::numeric_limits<std::size_t>::max();
  };

  HandshakeLimiter(core::EventLoop& loop, std::shared_ptr<rpc::Poller> poller, Rules rules);
  ~HandshakeLimiter() override { poller_->remove(token_); }

  // Returns the handshake that must make room, if any, for the caller to reject.
  std::shared_ptr<PendingHandshake> enter(std::weak_ptr<PendingHandshake> pending, std::string host);
  Found poll(Cause cause) noexcept override;

 private:
  struct Entry {
    std::weak_ptr<PendingHandshake> pending;
    std::string host;
    Duration waited{};
  };

  std::shared_ptr<PendingHandshake> make_room();
  void tick_soon();

  core::EventLoop& loop_;
  const std::shared_ptr<rpc::Poller> poller_;
  const Rules rules_;

  std::mutex mutex_;
  // Oldest first.
  std::deque<Entry> entries_;
  // Not 0 while the clock runs.
  rpc::Poller::Token token_ = 0;
};

}  // namespace tensorcall::agents
