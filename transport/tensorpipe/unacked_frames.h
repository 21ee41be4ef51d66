// The frames that go by pipe, each kept until the peer has it. So a pipe can be closed at any moment, which
// is the only way to take memory back from TensorPipe, and nothing is lost. Not thread-safe.
#pragma once

#include <deque>
#include <list>
#include <optional>
#include <string>
#include <vector>

#include "transport/part_copier.h"
#include "transport/tensorpipe/pipe.h"

namespace tensorcall::transport::pipes {

class UnackedFrames {
 public:
  // Writes a copy of it.
  void send_small(const Frame& frame, Pipe& pipe, Counts received);
  void hold_large(Frame frame);
  // Writes as much of the large frames as may be under way at once.
  void feed(Pipe& pipe, Counts received);
  // Throws SerializationError for more than was sent.
  void acknowledge(Counts arrived);
  // Connection::flush.
  void hand_back(std::vector<Frame>& finished);
  bool has_finished() const noexcept { return !finished_.empty(); }
  // On this pipe, in whole.
  Counts sent() const noexcept;

  bool holds_any() const noexcept { return !large_.empty(); }
  bool holds(std::uint64_t ticket) const;
  // Whether the pipe must be closed before the next two.
  bool has_begun(std::uint64_t ticket);
  bool detach_some(std::uint64_t ticket);
  // Returns false, and does nothing, if the frame may arrive.
  bool withdraw(std::uint64_t ticket, std::vector<Frame>& finished);

  // Once a pipe has ended and its last counts are acknowledged. Returns the frames that must go another
  // way: the small ones that it has lost, and large ones that would never arrive if pipes go on ending so
  // soon. The others start over.
  std::vector<Frame> rewind();
  // The large frames, none of which may have begun.
  std::vector<Frame> release();

 private:
  struct Large {
    Frame frame;
    std::optional<Packer> packer;
    PartCopier copier;
    // It is not written meanwhile, or the next step would have to close the pipe again.
    bool is_being_copied = false;
    bool is_detached = false;
    bool has_started_over = false;

    bool is_written() const noexcept { return packer && packer->done(); }
  };

  std::list<Large>::iterator find(std::uint64_t ticket);

  // Each message's metadata.
  std::deque<std::string> small_;
  // Those that are written come first.
  std::list<Large> large_;
  std::size_t written_ = 0;
  Counts acknowledged_;
  std::vector<Frame> finished_;
};

}  // namespace tensorcall::transport::pipes
