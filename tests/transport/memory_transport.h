// A transport within one process, written on public headers alone. It is as unlike the built-in ones as the
// interface allows: it has no descriptor, holds every frame, and moves them on a thread of its own.
#pragma once

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include <tensorcall/error.h>
#include <tensorcall/transport.h>

namespace tensorcall::conformance {

class MemoryTransport final : public Transport {
 public:
  ~MemoryTransport() override {
    {
      const std::lock_guard lock(hub_->mutex);
      hub_->stopping = true;
    }
    hub_->changed.notify_one();
    courier_.join();
  }

  std::string name() const override { return "memory"; }

  std::unique_ptr<Listener> listen(const Endpoint& /*where*/, OnAccept on_accept) override {
    const std::lock_guard lock(hub_->doors_mutex);
    hub_->doors[++hub_->last_port] = std::move(on_accept);
    return std::make_unique<Door>(hub_, hub_->last_port);
  }

  void connect(const Endpoint& where, OnConnect on_connect) override {
    std::unique_lock lock(hub_->doors_mutex);
    const auto door = hub_->doors.find(where.port);
    if (door == hub_->doors.end()) {
      lock.unlock();
      return on_connect(nullptr, "nothing in this process listens there");
    }
    const auto a = std::make_shared<Side>();
    const auto b = std::make_shared<Side>();
    door->second(std::make_unique<Pipe>(hub_, b, a));
    lock.unlock();
    on_connect(std::make_unique<Pipe>(hub_, a, b), {});
  }

 private:
  struct Side {
    std::list<Frame> outbox;
    std::list<Frame> delivered;
    std::list<Frame> inbox;
    Connection::Waker waker;
    Connection::Traffic traffic;
    bool closed = false;

    void wake() {
      if (waker) std::exchange(waker, nullptr)();
    }
  };

  struct Hub {
    // Guards every Side too.
    std::mutex mutex;
    std::condition_variable changed;
    std::map<Side*, Side*> routes;
    bool stopping = false;

    // Held during `on_accept`, so that none runs after its listener is gone.
    std::mutex doors_mutex;
    std::map<std::uint16_t, OnAccept> doors;
    std::uint16_t last_port = 0;
  };

  class Door final : public Listener {
   public:
    Door(std::shared_ptr<Hub> hub, std::uint16_t port) : hub_(std::move(hub)), port_(port) {}
    ~Door() override {
      const std::lock_guard lock(hub_->doors_mutex);
      hub_->doors.erase(port_);
    }
    Endpoint endpoint() const override { return {"memory", port_}; }

   private:
    std::shared_ptr<Hub> hub_;
    std::uint16_t port_;
  };

  class Pipe final : public Connection {
   public:
    Pipe(std::shared_ptr<Hub> hub, std::shared_ptr<Side> own, std::shared_ptr<Side> peer)
        : hub_(std::move(hub)), own_(std::move(own)), peer_(std::move(peer)) {
      const std::lock_guard lock(hub_->mutex);
      hub_->routes[own_.get()] = peer_.get();
    }

    ~Pipe() override {
      // Destroyed after the lock, because a frame's owners may run any code.
      Side left{.closed = true};
      const std::lock_guard lock(hub_->mutex);
      hub_->routes.erase(own_.get());
      std::swap(left, *own_);
      peer_->wake();
    }

    bool send(Frame& frame, bool /*more*/) override {
      const std::lock_guard lock(hub_->mutex);
      own_->outbox.push_back(std::move(frame));
      hub_->changed.notify_one();
      return false;
    }

    bool flush(std::vector<Frame>& finished) override {
      const std::lock_guard lock(hub_->mutex);
      for (Frame& frame : own_->delivered) finished.push_back(std::move(frame));
      return !std::exchange(own_->delivered, {}).empty();
    }

    Step receive(Frame& frame, const Intake& intake) override {
      const std::lock_guard lock(hub_->mutex);
      if (own_->inbox.empty()) {
        if (peer_->closed) throw PeerLostError("the peer closed the connection");
        return Step::idle;
      }
      const Frame& next = own_->inbox.front();
      intake.check(next.head.size(), next.buffer_count(), next.size());
      frame = gathered(next, intake);
      own_->traffic.received += frame.size();
      own_->inbox.pop_front();
      hub_->changed.notify_one();
      return Step::frame;
    }

    void detach(std::uint64_t ticket) override {
      const std::lock_guard lock(hub_->mutex);
      for (Frame& frame : own_->outbox) {
        if (frame.ticket == ticket) frame.parts = gathered(frame).parts;
      }
    }

    void halt() noexcept override {
      const std::lock_guard lock(hub_->mutex);
      hub_->routes.erase(own_.get());
    }

    Wakeup arm(const Waker& waker) override {
      const std::lock_guard lock(hub_->mutex);
      own_->waker = waker;
      return {.now = !own_->inbox.empty() || !own_->delivered.empty() || peer_->closed};
    }

    Traffic traffic() const override {
      const std::lock_guard lock(hub_->mutex);
      return own_->traffic;
    }

   private:
    std::shared_ptr<Hub> hub_;
    std::shared_ptr<Side> own_;
    std::shared_ptr<Side> peer_;
  };

  static constexpr std::size_t kInboxFrames = 8;

  static Frame gathered(const Frame& frame, const Intake& intake = {}) {
    Frame copy{.head = frame.head};
    for (const Frame::Part* part = frame.parts.begin(); part != frame.parts.end();) {
      const Frame::Part* last = part + 1;
      std::size_t size = part->buffer.size();
      for (; last != frame.parts.end() && last->continues; ++last) size += last->buffer.size();
      copy.parts.push_back({intake.allocate(size, part->buffer.device())});
      for (std::byte* to = copy.parts.back().buffer.data(); part != last; ++part)
        to = std::copy_n(part->buffer.data(), part->buffer.size(), to);
    }
    return copy;
  }

  static void carry(Hub& hub) {
    for (std::unique_lock lock(hub.mutex); !hub.stopping; hub.changed.wait(lock)) {
      for (const auto& [from, to] : hub.routes) {
        while (!from->outbox.empty() && to->inbox.size() < kInboxFrames) {
          to->inbox.push_back(gathered(from->outbox.front()));
          from->traffic.sent += to->inbox.back().size();
          from->delivered.splice(from->delivered.end(), from->outbox, from->outbox.begin());
          from->wake();
          to->wake();
        }
      }
    }
  }

  std::shared_ptr<Hub> hub_ = std::make_shared<Hub>();
  std::thread courier_{[this] { carry(*hub_); }};
};

}  // namespace tensorcall::conformance
