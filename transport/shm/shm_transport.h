// Finds peers on this machine. The probe is the connection itself: an abstract Unix socket with a random name
// can be reached only from the same machine and network namespace. Thread-safe.
#pragma once

#include <memory>
#include <optional>

#include <tensorcall/transport.h>

#include "core/os/event_loop.h"
#include "transport/shm/shared_memory.h"

namespace tensorcall::transport {

class ShmTransport final : public Transport {
 public:
  explicit ShmTransport(core::EventLoop& loop) : loop_(loop) {}

  std::string name() const override { return "shm"; }
  // Picks its own name, whatever `where` says.
  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override;
  void connect(const Endpoint& where, OnConnect on_connect) override;

  // Memory that can be given to a peer without a copy. Nothing if that would not pay or cannot be had.
  std::optional<Buffer> allocate(std::size_t size);
  SharedMemory::Usage usage() const { return memory_->usage(); }
  void trim() { memory_->trim(); }

 private:
  core::EventLoop& loop_;
  const std::shared_ptr<SharedMemory> memory_ = std::make_shared<SharedMemory>();
};

}  // namespace tensorcall::transport
