// The half of a CudaConnection that turns a sender's notes back into frames. Calls must not overlap.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "transport/cuda/borrower.h"

namespace tensorcall::transport::cuda {

class Receiver {
 public:
  Receiver(Wire& wire, std::shared_ptr<Mailbox> mailbox, std::shared_ptr<const Pairing> pairing);

  // Connection::receive on the wire, except that chunks are read straight into pinned memory.
  Connection::Step read(Frame& frame, const Intake& intake);
  // Takes a sender's note out of `frame`. Returns true if it has put a whole frame there instead.
  bool on_note(Frame& frame, const Intake& intake);
  void flush() { borrower_.flush(); }

 private:
  struct Incoming {
    // Null until its message is here, which its chunks may overtake.
    detail::Ref<Arrival> arrival;
    std::vector<Frame> early_chunks;
    Frame frame;
    std::uint64_t bytes_to_come = 0;
  };

  void on_message(const Message& message, NoteReader& reader, Frame& note, const Intake& intake);
  void on_chunk(Frame& note, Incoming& incoming);
  bool finish(std::uint64_t message, Frame& frame);
  bool may_pin() const noexcept;

  Wire& wire_;
  const std::shared_ptr<const Pairing> pairing_;
  Borrower borrower_;
  std::map<std::uint64_t, Incoming> incoming_;
  // Any GPU that chunks have gone to.
  Gpu* upload_target_ = nullptr;
  // Each chunk that is being uploaded holds a reference.
  const std::shared_ptr<const void> uploading_ = std::make_shared<char>();
};

}  // namespace tensorcall::transport::cuda
