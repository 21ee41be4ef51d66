// Frames as TensorPipe's messages, and back. A small frame is copied into one message's metadata. A large one
// is cut into several, whose tensors point into its buffers. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include <tensorpipe/tensorpipe.h>

#include <tensorcall/transport.h>

#include "transport/stream/span_queue.h"
#include "transport/tensorpipe/notes.h"

namespace tensorcall::transport::pipes {

namespace tp = tensorpipe;

inline bool is_small(const Frame& frame) noexcept { return frame.size() <= (64 << 10); }

tp::Message::Tensor tensor_at(void* data, std::size_t size);
// Whether TensorPipe can be asked to read it. It aborts the process over a device that it has no channel for.
bool is_on_host(const tp::Descriptor::Tensor& tensor);

class Packer {
 public:
  // The frame must stay where it is.
  explicit Packer(const Frame& frame);

  bool done() const noexcept { return table_.empty() && body_.empty(); }
  // Each message also tells the peer what has been received from it.
  tp::Message next(Counts received);

 private:
  const bool is_small_;
  // Empty once the first message is made.
  std::string table_;
  SpanQueue body_;
};

class Unpacker {
 public:
  struct Step {
    // Where the message's tensors go.
    tp::Allocation allocation;
    // It must be kept until they have been read.
    std::shared_ptr<Frame> frame;
    bool completes_frame = false;
    bool is_small = false;
    Counts acknowledged;
  };

  // Throws SerializationError for a message that is malformed or past the limits.
  Step take(const tp::Descriptor& message, const Intake& intake);

 private:
  struct Open {
    std::shared_ptr<Frame> frame;
    SpanQueue room;
  };

  Open large_;
};

// The frame that was packed into that metadata.
Frame unpack_small(std::string metadata);

}  // namespace tensorcall::transport::pipes
