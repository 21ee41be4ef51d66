// The half of the device path that sends frames with device buffers. Calls must not overlap.
//
// A frame leaves only when its event has passed. Sending the event instead would let it leave sooner, but a
// stream that waits for the event of a process that has died can never be made to go on.
#pragma once

#include <list>
#include <map>
#include <string>
#include <vector>

#include "transport/cuda/protocol/staged.h"
#include "transport/cuda/protocol/streamer.h"
#include "transport/part_copier.h"

namespace tensorcall::transport::cuda {

class Sender {
 public:
  Sender(Wire& wire, std::shared_ptr<TaskInbox> inbox, const PeerConfig& config);

  // These are Connection's. `send` always holds the frame, which must be staged.
  void send(Frame& frame);
  bool flush(std::vector<Frame>& finished);
  bool arm(const Connection::Waker& waker);
  void halt() noexcept { streamer_.halt(); }
  // For a ticket that it `holds`.
  bool detach_some(std::uint64_t ticket);
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished);

  bool holds(std::uint64_t ticket) const { return outgoing_.contains(ticket); }
  // For the notes of a receiver.
  void on_note(NoteReader& note);

 private:
  struct Outgoing;
  using Lane = std::list<Outgoing*>;

  struct Outgoing {
    Frame frame;
    Staged* staged = nullptr;
    // The frame's other parts, or copies of them.
    Frame::Parts host_parts;
    PartCopier copier;
    // How many of its items the exporter has prepared, after its window.
    std::size_t prepared = 0;
    bool is_watched = false;
    // If there is one, it goes in place of the device buffers.
    std::string error;
    // Its place until it leaves, and then the ticket of its note.
    std::optional<Lane::iterator> place;
    std::uint64_t note = 0;
  };

  bool advance();
  bool is_ready(Outgoing& outgoing);
  void dispatch(Outgoing& outgoing);
  void on_verdict(const Verdict& verdict, const std::string& reason);

  Wire& wire_;
  PathCounters& counters_;
  Exporter exporter_;
  Streamer streamer_;
  // By ticket.
  std::map<std::uint64_t, Outgoing> outgoing_;
  // Those that have not left, by their stream. Only the first of each can be the next to be ready.
  std::map<std::pair<Gpu*, Stream>, Lane> lanes_;
  std::vector<std::uint64_t> sent_;
};

}  // namespace tensorcall::transport::cuda
