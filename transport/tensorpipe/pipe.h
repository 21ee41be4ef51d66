// One of TensorPipe's pipes: tied to a peer by a ticket, and read by TensorPipe's own threads. Calls must not
// overlap.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/tensorpipe/message_codec.h"
#include "transport/tensorpipe/pipe_context.h"

namespace tensorcall::transport::pipes {

// All that the other end needs to open a pipe. The ticket is a secret, and good for that pipe alone.
struct Invitation {
  // Throws SerializationError.
  static Invitation parse(const std::string& text);
  std::string to_text() const;

  std::string back_end;
  int lanes = 0;
  std::string address;
  std::string ticket;
};

class Pipe {
 public:
  struct Arrival {
    Frame frame;
    bool is_small = false;
  };

  // What has happened since the last look.
  struct News {
    // The ticket has come.
    bool is_proved = false;
    std::vector<Arrival> arrivals;
    Counts acknowledged;
    bool has_read = false;
    bool has_written = false;
    // Why the pipe is of no more use.
    std::optional<std::string> failure;
    // The peer sent what this agent does not take.
    std::exception_ptr refusal;
  };

  // Listens on that host until the ticket has come, and then reads.
  Pipe(BackEnd& back_end, const std::string& host, const Intake& intake);
  // Dials, and sends the ticket.
  Pipe(BackEnd& back_end, Invitation invitation, const Intake& intake);
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  ~Pipe() { close(); }

  const Invitation& invitation() const noexcept { return invitation_; }
  void set_intake(const Intake& intake);
  // For the end that dialled, once it knows whom it has reached.
  void start_reading();
  void write(tp::Message message);
  // For another message with tensors. If not, there is news once there is.
  bool has_room();
  // Returns once no tensor's memory is read any more. That waits for TensorPipe's threads, and never for the
  // peer.
  void close() noexcept;

  bool has_news() const noexcept;
  News take_news();
  // Returns whether there is news already. Otherwise the next calls the waker.
  bool arm(const Connection::Waker& waker);
  void disarm();
  Connection::Traffic traffic() const;

 private:
  class Shared;

  Invitation invitation_;
  PipeContext context_;
  const std::shared_ptr<Shared> shared_;
};

}  // namespace tensorcall::transport::pipes
