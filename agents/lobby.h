// Limits the connections that have proved nothing yet, in number and in time. Thread-safe.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>
#include <string>

#include "core/event_loop.h"

namespace tensorcall::agents {

class Lobby : public std::enable_shared_from_this<Lobby> {
 public:
  // It leaves by being destroyed.
  class Guest {
   public:
    virtual ~Guest() = default;
    // It has sent a whole message that makes sense. This takes no lock.
    virtual bool has_spoken() const noexcept = 0;
    virtual void turn_away(const char* reason) = 0;
  };

  // Time in which this process is frozen does not count against `patience`.
  Lobby(core::EventLoop& loop, Duration patience, std::size_t capacity);

  // Returns the guest that must make room, if any, for the caller to turn away.
  std::shared_ptr<Guest> enter(std::weak_ptr<Guest> guest, std::string host);

 private:
  struct Stay {
    std::weak_ptr<Guest> guest;
    std::string host;
    Duration waited{};
  };

  std::shared_ptr<Guest> make_room();
  void tick_soon();
  void tick();

  core::EventLoop& loop_;
  const Duration patience_;
  const std::size_t capacity_;

  std::mutex mutex_;
  // Oldest first.
  std::deque<Stay> stays_;
  bool is_ticking_ = false;
};

}  // namespace tensorcall::agents
