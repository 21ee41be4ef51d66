// The frames whose stripes are arriving. Each gets its memory when it is announced, and stripes are read
// straight into that. Thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include <tensorcall/transport.h>

#include "transport/lanes/message.h"

namespace tensorcall::transport::lanes {

// A frame's buffers, laid end to end.
class BufferChain {
 public:
  void add(Buffer buffer);
  std::uint64_t size() const noexcept { return ends_.empty() ? 0 : ends_.back(); }
  // As much of that range as lies in one buffer. Throws if it begins past the end.
  Buffer at(std::uint64_t offset, std::uint64_t size) const;

 private:
  std::vector<Buffer> buffers_;
  std::vector<std::uint64_t> ends_;
};

// The note from which the peer's Arrivals learn of a frame. It refers to the frame's head.
Frame announcement_of(std::uint64_t id, const Frame& frame);

class Arrivals {
 public:
  // These throw if the peer cannot have sent that, or if the frame is past the limits.
  void on_announcement(const Frame& note, const Intake& intake);
  void on_abort(const Message& abort);
  // Returns whether the frame is whole.
  bool on_landed(const Message& stripe);

  // Null until it has been announced.
  std::shared_ptr<const BufferChain> find(std::uint64_t id);
  // Appends those that are whole.
  void take_whole(std::vector<Frame>& frames);
  bool empty();

 private:
  struct Arrival {
    Frame frame;
    std::shared_ptr<const BufferChain> destination;
    std::uint64_t missing = 0;
    bool is_aborted = false;
  };

  bool account_for(const Message& message);

  std::mutex mutex_;
  std::map<std::uint64_t, Arrival> arrivals_;
  std::vector<std::uint64_t> ended_;
};

}  // namespace tensorcall::transport::lanes
