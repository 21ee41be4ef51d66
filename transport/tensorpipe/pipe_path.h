// The bulk path through a pipe of TensorPipe's. Its wire is called the line: a TCP connection, on which the
// agents prove their token before TensorPipe reads a byte. The line then sets the pipe up, and stands in
// while there is none. An open pipe takes small frames too, so that heartbeats find one that has stalled.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/options.h>

#include "core/os/clock.h"
#include "transport/bulk/bulk_path.h"
#include "transport/tensorpipe/control_connection.h"
#include "transport/tensorpipe/unacked_frames.h"

namespace tensorcall::transport::pipes {

// What one transport's connections share.
struct Means {
  // Best first.
  std::vector<std::unique_ptr<BackEnd>> back_ends;
  // It may be called under a link's lock.
  std::function<void(LogLevel, std::string)> log;
};

class PipePath final : public BulkPath {
 public:
  PipePath(std::unique_ptr<Connection> line, std::shared_ptr<const Means> means, bool is_acceptor) noexcept
      : BulkPath(std::move(line)), means_(std::move(means)), is_acceptor_(is_acceptor) {}
  ~PipePath() override { halt(); }

  bool send(Frame& frame, bool more) override;
  bool flush(std::vector<Frame>& finished) override;
  Step receive(Frame& frame, const Intake& intake) override;
  Wakeup arm(const Waker& waker) override;
  Wakeup disarm() override;
  void trim() override;
  void on_trusted() noexcept override;
  void halt() noexcept override;

  // The one that frames go over now, or nothing.
  std::string back_end() const {
    return state_ == State::open ? pipe_->invitation().back_end : std::string();
  }

 private:
  enum class State : std::uint8_t {
    untrusted,
    // The acceptor is about to send an invitation.
    inviting,
    opening,
    open,
    // This end has closed the pipe, and waits to hear what the other has received from it.
    ending,
    // No back end works.
    without,
    halted,
  };

  bool holds(std::uint64_t ticket) const override { return unacked_.holds(ticket); }
  bool detach_held(std::uint64_t ticket) override;
  bool cancel_held(std::uint64_t ticket, std::vector<Frame>& finished) override;
  Traffic own_traffic() const override;

  bool awaits_pipe() const noexcept;
  bool has_work() const noexcept;
  void adopt(const Intake& intake);
  void collect();
  Step read_line(Frame& frame);
  void follow(const Note& note);
  void advance();
  void divert(std::vector<Frame> frames);
  void invite();
  void on_invitation(const std::string& text);
  void on_open();
  void end_pipe(const std::string& failure);
  void on_ended(const Note& note);
  void give_up_back_end(const std::string& reason);
  void report_received();

  ControlConnection control_{*wire_};
  const std::shared_ptr<const Means> means_;
  const bool is_acceptor_;
  State state_ = State::untrusted;
  std::optional<Intake> intake_;
  // On the acceptor, the index of the back end to try.
  std::size_t choice_ = 0;
  int seconds_opening_ = 0;
  // Empty if this end has closed the pipe on purpose.
  std::string own_failure_;
  // Once the peer has closed: how many small frames it had sent by pipe.
  std::optional<std::uint64_t> last_small_;

  UnackedFrames unacked_;
  // Frames that waited for a pipe, and that the line has taken at once.
  std::vector<Frame> diverted_;
  // After the unacknowledged frames, whose memory it reads.
  std::optional<Pipe> pipe_;
  Traffic of_ended_pipes_;
  // What `collect` has learnt, and has not been acted on.
  Pipe::News news_;
  std::deque<Frame> arrivals_;
  Counts received_;
  Counts reported_;
  core::Time next_read_;
  core::Time next_written_;
};

}  // namespace tensorcall::transport::pipes
