// How blocks get from a connection's sender to its receiver: as descriptors over a Unix socket, or hand to
// hand if both are in one process. Calls to either end must not overlap. What fails throws Error.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "transport/cuda/gpu.h"
#include "transport/local_socket.h"

namespace tensorcall::transport::cuda {

// Each with the number that the sender knows it by.
using Blocks = std::vector<std::pair<std::uint64_t, std::shared_ptr<Block>>>;

struct Shelf;

// The receiver listens, so that whoever else finds the name gets no memory.
class Inlet {
 public:
  Inlet();
  Inlet(const Inlet&) = delete;
  Inlet& operator=(const Inlet&) = delete;
  ~Inlet();

  const std::string& name() const noexcept { return listener_.name; }
  // What has been passed since the last call. Blocks are missing if the process is short of descriptors.
  // The first ends the listening.
  Blocks collect();

 private:
  BoundSocket listener_;
  core::Descriptor socket_;
  const std::shared_ptr<Shelf> shelf_;
};

class Outlet {
 public:
  // Takes an inlet's name.
  explicit Outlet(const std::string& name);

  bool is_in_process() const noexcept { return shelf_ != nullptr; }
  // The inlet can collect it as soon as this returns.
  void pass(std::uint64_t number, const std::shared_ptr<Block>& block);

 private:
  core::Descriptor socket_;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace tensorcall::transport::cuda
