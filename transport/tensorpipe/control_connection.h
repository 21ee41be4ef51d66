// Tells notes on the line of a PipePath from the frames that no pipe takes. Calls must not overlap.
#pragma once

#include <optional>

#include <tensorcall/transport.h>

#include "transport/tensorpipe/notes.h"

namespace tensorcall::transport::pipes {

class ControlConnection {
 public:
  explicit ControlConnection(Connection& line) noexcept : line_(line) {}

  bool send(Frame& frame, bool more) {
    frame.head.push_back(static_cast<std::byte>(Note::Type::frame));
    return line_.send(frame, more);
  }

  // The connection must take small frames at once and keep their order, as TCP's does.
  void send(const Note& note) {
    Frame frame = note.to_frame();
    line_.send(frame, false);
  }

  // Before `receive`. The type at the end of a head does not count against the limits.
  void set_intake(const Intake& intake) {
    intake_ = intake;
    for (std::uint64_t* limit : {&intake_.limits.max_message_bytes, &intake_.limits.max_metadata_bytes})
      *limit = std::max(*limit, *limit + 1);
  }

  // On Step::frame, it has filled either `frame` or `note`.
  Connection::Step receive(Frame& frame, std::optional<Note>& note) {
    const Connection::Step step = line_.receive(frame, intake_);
    if (step != Connection::Step::frame) return step;
    if (frame.head.empty()) throw SerializationError("the peer does not speak TensorPipe's transport");
    const auto type = static_cast<Note::Type>(frame.head.back());
    frame.head.resize(frame.head.size() - 1);
    if (type != Note::Type::frame) note = Note::parse(type, std::exchange(frame, {}).head);
    return step;
  }

 private:
  Connection& line_;
  Intake intake_;
};

}  // namespace tensorcall::transport::pipes
