// One of TensorPipe's transports, with the channel that goes over it. Thread-safe.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include <tensorpipe/tensorpipe.h>

namespace tensorcall::transport::pipes {

// A back end's threads, which all its pipes share. It must not be destroyed on one of them.
struct Loops {
  Loops() = default;
  Loops(const Loops&) = delete;
  Loops& operator=(const Loops&) = delete;
  ~Loops();

  std::vector<std::shared_ptr<tensorpipe::transport::Context>> contexts;
};

class BackEnd {
 public:
  struct Kind {
    std::string name;
    std::function<std::shared_ptr<tensorpipe::transport::Context>()> create;
    // The multiplexed channel spreads each tensor over this many connections, each with a thread. With 0, the
    // basic channel is used.
    int lanes = 0;
    // Throws if TensorPipe could not make one more pipe. It would find that out on its own thread, and abort.
    std::function<void()> check;
  };

  static constexpr int kMostLanes = 8;

  explicit BackEnd(Kind kind) : kind_(std::move(kind)) {}

  const std::string& name() const noexcept { return kind_.name; }
  int lanes() const noexcept { return kind_.lanes; }
  // For one more pipe. The threads run only while there are pipes. Throws if the back end cannot be used.
  std::shared_ptr<Loops> acquire();

 private:
  const Kind kind_;
  std::mutex mutex_;
  std::weak_ptr<Loops> loops_;
};

BackEnd::Kind multiplexed_tcp();
BackEnd::Kind infiniband();
// Empty if this machine has a device, whether or not that works.
std::string why_no_infiniband();

}  // namespace tensorcall::transport::pipes
