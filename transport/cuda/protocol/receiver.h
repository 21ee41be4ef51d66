// The half of the device path that turns a sender's notes back into frames. Calls must not overlap.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "transport/cuda/ipc/importer.h"
#include "transport/cuda/memory/pinned.h"

namespace tensorcall::transport::cuda {

class Receiver {
 public:
  Receiver(Wire& wire, std::shared_ptr<TaskInbox> inbox, std::shared_ptr<const PeerConfig> config);

  // Connection::receive on the wire, except that chunks are read straight into pinned memory.
  Connection::Step read(Frame& frame, const Intake& intake);
  // For the notes of a sender.
  void on_note(Frame note, const Intake& intake);
  // Whether notes have made a frame whole.
  bool has_frame() const noexcept { return !whole_.empty(); }
  Frame take_frame();
  void flush() { importer_.flush(); }

 private:
  struct Incoming {
    // Null until its message is here, which its chunks may overtake, and has its memory.
    detail::Ref<PendingTensors> arrival;
    std::vector<Frame> early_chunks;
    Frame frame;
    std::uint64_t bytes_to_come = 0;
    std::size_t slices_being_copied = 0;
  };

  Buffer place(std::span<const std::byte> head, std::size_t size) const;
  void on_message(const Message& message, NoteReader& reader, Frame& note, const Intake& intake);
  void on_chunk(Frame& note, Incoming& incoming);
  void on_slice(const Chunk& chunk, const Entry& entry, Incoming& incoming);
  void on_allocated(std::uint64_t message, detail::Ref<PendingTensors> arrival);
  void finish(std::uint64_t message);
  std::optional<Buffer> take_pinned(std::size_t size);

  Wire& wire_;
  const std::shared_ptr<const PeerConfig> config_;
  const std::shared_ptr<TaskInbox> inbox_;
  Importer importer_;
  PinnedSupply pinned_;
  std::map<std::uint64_t, Incoming> incoming_;
  std::deque<Frame> whole_;
  // Any GPU that chunks have gone to.
  Gpu* upload_target_ = nullptr;
  // Each chunk that is being uploaded holds a reference.
  const std::shared_ptr<const void> uploading_ = std::make_shared<char>();
};

}  // namespace tensorcall::transport::cuda
