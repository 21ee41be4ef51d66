// What the two ends of a PipePath tell each other over their line. docs/wire-format.md has the bytes.
#pragma once

#include <cstdint>
#include <cstring>
#include <span>
#include <string>

#include <tensorcall/error.h>
#include <tensorcall/frame.h>

namespace tensorcall::transport::pipes {

// Frames of one pipe. Those of each kind arrive in order.
struct Counts {
  std::uint64_t small = 0;
  std::uint64_t large = 0;
};

struct Note {
  // The last byte of every head on the line.
  enum class Type : std::uint8_t {
    // Not a note, but one of the agent's frames.
    frame = 0,
    // From the acceptor. The text is an Invitation, or empty if it has no back end left to try.
    invitation = 1,
    // From the acceptor: the ticket has come through.
    proved = 2,
    // The counts are what has arrived.
    received = 3,
    // The same, and nothing more is taken from this pipe. The text says what went wrong, if anything did.
    ended = 4,
    // The connection closes. The counts are what has been sent.
    farewell = 5,
  };

  // Of a head without its last byte.
  static Note parse(Type type, const Frame::Head& head) {
    if (type > Type::farewell || head.size() < sizeof(Counts))
      throw SerializationError("the peer sent a malformed note about its pipe");
    Note note{type};
    std::memcpy(&note.counts, head.data(), sizeof(Counts));
    note.text.assign(reinterpret_cast<const char*>(head.data()) + sizeof(Counts),
                     head.size() - sizeof(Counts));
    return note;
  }

  Frame to_frame() const {
    // It must be within any agent's limits.
    constexpr std::size_t kLongestText = 900;
    Frame frame;
    frame.head.append(std::as_bytes(std::span(&counts, 1)));
    frame.head.append(std::as_bytes(std::span(text.data(), std::min(text.size(), kLongestText))));
    frame.head.push_back(static_cast<std::byte>(type));
    return frame;
  }

  Type type = Type::frame;
  Counts counts;
  std::string text;
};

}  // namespace tensorcall::transport::pipes
