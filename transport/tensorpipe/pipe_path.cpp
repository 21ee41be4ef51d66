#include "transport/tensorpipe/pipe_path.h"

#include <algorithm>

#include <fmt/core.h>

namespace tensorcall::transport::pipes {
namespace {

// Large frames wait this long for a pipe, since the line may be much slower.
constexpr int kSecondsToWait = 2;
constexpr int kSecondsToOpen = 20;
// The peer keeps a copy of each small frame until it hears of it.
constexpr std::uint64_t kMostUnreported = 64;

bool have_same_limits(const Intake& a, const Intake& b) noexcept {
  const auto sizes = [](const Limits& each) {
    return std::tie(each.max_message_bytes, each.max_metadata_bytes, each.max_tensors);
  };
  return sizes(a.limits) == sizes(b.limits);
}

// Progress makes the agent poll, which takes a core from the threads that make it. So it is told only often
// enough for the shortest heartbeat timeout.
bool is_time_for(core::Time& next_report) noexcept {
  const core::Time now = core::Clock::now();
  if (now < next_report) return false;
  next_report = now + std::chrono::milliseconds(20);
  return true;
}

[[noreturn]] void refuse_note() { throw SerializationError("the peer sent a note about a pipe out of turn"); }

}  // namespace

bool PipePath::send(Frame& frame, bool more) {
  const bool is_open = state_ == State::open;
  if (is_small(frame) ? !is_open : !is_open && !awaits_pipe()) return control_.send(frame, more);
  if (is_small(frame)) {
    unacked_.send_small(frame, *pipe_, received_);
    return true;
  }
  unacked_.hold_large(std::move(frame));
  if (is_open) unacked_.feed(*pipe_, received_);
  return false;
}

bool PipePath::flush(std::vector<Frame>& finished) {
  collect();
  if (state_ == State::open) unacked_.feed(*pipe_, received_);
  unacked_.hand_back(finished);
  for (Frame& frame : std::exchange(diverted_, {})) finished.push_back(std::move(frame));
  const bool has_written = std::exchange(news_.has_written, false) && is_time_for(next_written_);
  return (!last_small_ && wire_->flush(finished)) || has_written;
}

// A note is no sign of life, so that heartbeats find a pipe that has stalled.
Connection::Step PipePath::receive(Frame& frame, const Intake& intake) {
  if (!intake_ || !have_same_limits(*intake_, intake)) adopt(intake);
  collect();
  if (arrivals_.empty()) {
    if (const Step step = read_line(frame); step != Step::idle) return step;
    advance();
  }
  if (arrivals_.empty())
    return std::exchange(news_.has_read, false) && is_time_for(next_read_) ? Step::progress : Step::idle;
  if (received_.large != reported_.large || received_.small >= reported_.small + kMostUnreported)
    report_received();
  news_.has_read = false;
  frame = std::move(arrivals_.front());
  arrivals_.pop_front();
  return Step::frame;
}

bool PipePath::detach_held(std::uint64_t ticket) {
  if (pipe_ && unacked_.has_begun(ticket)) end_pipe({});
  if (unacked_.holds(ticket) && !unacked_.detach_some(ticket)) return false;
  if (state_ == State::open) unacked_.feed(*pipe_, received_);
  return true;
}

bool PipePath::cancel_held(std::uint64_t ticket, std::vector<Frame>& finished) {
  if (pipe_ && unacked_.has_begun(ticket)) end_pipe({});
  return unacked_.holds(ticket) && unacked_.withdraw(ticket, finished);
}

Connection::Wakeup PipePath::arm(const Waker& waker) {
  Wakeup wakeup = last_small_ ? Wakeup() : wire_->arm(waker);
  wakeup.now |= (pipe_ && pipe_->arm(waker)) || has_work();
  return wakeup;
}

Connection::Wakeup PipePath::disarm() {
  if (pipe_) pipe_->disarm();
  return wire_->disarm();
}

void PipePath::trim() {
  wire_->trim();
  if (received_.small != reported_.small) report_received();
  if (state_ != State::opening) return;
  if (++seconds_opening_ >= kSecondsToOpen && pipe_)
    news_.failure = fmt::format("no connection came about in {} s", kSecondsToOpen);
}

void PipePath::on_trusted() noexcept {
  if (state_ == State::untrusted) state_ = is_acceptor_ ? State::inviting : State::opening;
}

// A write that TensorPipe has been given goes out before the close that follows it.
void PipePath::halt() noexcept {
  const bool was_open = std::exchange(state_, State::halted) == State::open;
  if (pipe_) pipe_->close();
  try {
    if (was_open && !last_small_) control_.send({Note::Type::farewell, unacked_.sent()});
  } catch (const std::exception&) {
    // The peer has gone first.
  }
}

Connection::Traffic PipePath::own_traffic() const {
  const Traffic pipe = pipe_ ? pipe_->traffic() : Traffic();
  return {pipe.sent + of_ended_pipes_.sent, pipe.received + of_ended_pipes_.received};
}

bool PipePath::awaits_pipe() const noexcept {
  return state_ == State::inviting || state_ == State::ending ||
         (state_ == State::opening && seconds_opening_ < kSecondsToWait);
}

bool PipePath::has_work() const noexcept {
  const bool must_divert = state_ != State::open && !awaits_pipe() && unacked_.holds_any();
  return state_ == State::inviting || must_divert || !arrivals_.empty() || !diverted_.empty() ||
         unacked_.has_finished() || news_.is_proved || news_.has_read || news_.has_written || news_.failure ||
         news_.refusal;
}

// TensorPipe's threads allocate by it, so that a tensor is read without waiting for this one.
void PipePath::adopt(const Intake& intake) {
  intake_ = intake;
  control_.set_intake(intake);
  if (pipe_) pipe_->set_intake(intake);
}

void PipePath::collect() {
  if (!pipe_ || !pipe_->has_news()) return;
  Pipe::News news = pipe_->take_news();
  for (Pipe::Arrival& arrival : news.arrivals) {
    ++(arrival.is_small ? received_.small : received_.large);
    arrivals_.push_back(std::move(arrival.frame));
  }
  unacked_.acknowledge(news.acknowledged);
  news_.is_proved |= news.is_proved;
  news_.has_read |= news.has_read;
  news_.has_written |= news.has_written;
  if (!news_.failure) news_.failure = std::move(news.failure);
  if (!news_.refusal) news_.refusal = std::move(news.refusal);
}

Connection::Step PipePath::read_line(Frame& frame) {
  while (!last_small_ && arrivals_.empty()) {
    std::optional<Note> note;
    const Step step = control_.receive(frame, note);
    if (!note) return step;
    follow(*note);
  }
  return Step::idle;
}

void PipePath::follow(const Note& note) {
  if (state_ == State::untrusted || state_ == State::inviting || state_ == State::without) refuse_note();
  switch (note.type) {
    case Note::Type::invitation:
      if (is_acceptor_ || state_ != State::opening || pipe_) refuse_note();
      return on_invitation(note.text);
    case Note::Type::proved:
      if (state_ == State::ending) return;
      if (is_acceptor_ || state_ != State::opening || !pipe_) refuse_note();
      pipe_->start_reading();
      return on_open();
    case Note::Type::ended:
      return on_ended(note);
    case Note::Type::farewell:
      last_small_ = note.counts.small;
      return;
    default:
      return unacked_.acknowledge(note.counts);
  }
}

// Takes the steps that no note calls for. Nothing that has arrived is still to be delivered, unless this adds
// to it.
void PipePath::advance() {
  if (!arrivals_.empty()) return;
  if (news_.refusal) std::rethrow_exception(news_.refusal);
  if (last_small_ && (!pipe_ || news_.failure || received_.small >= *last_small_))
    throw PeerLostError("the peer closed the connection");
  if (news_.failure) end_pipe(std::string(*news_.failure));
  if (std::exchange(news_.is_proved, false)) {
    control_.send({Note::Type::proved});
    on_open();
  }
  if (state_ == State::inviting) invite();
  if (state_ == State::open || awaits_pipe()) return;
  divert(unacked_.release());
}

// A small frame is kept as a copy, which nobody waits for.
void PipePath::divert(std::vector<Frame> frames) {
  for (Frame& frame : frames) {
    const bool is_held = !is_small(frame);
    if (control_.send(frame, false) && is_held) diverted_.push_back(std::move(frame));
  }
}

// It listens at the address that the peer has reached already.
void PipePath::invite() {
  const std::string host = wire_->local_host();
  while (!pipe_ && choice_ != means_->back_ends.size()) {
    try {
      pipe_.emplace(*means_->back_ends[choice_], host.empty() ? "127.0.0.1" : host, *intake_);
    } catch (const std::exception& error) {
      give_up_back_end(error.what());
    }
  }
  state_ = pipe_ ? State::opening : State::without;
  control_.send({Note::Type::invitation, {}, pipe_ ? pipe_->invitation().to_text() : std::string()});
}

void PipePath::on_invitation(const std::string& text) {
  if (text.empty()) {
    state_ = State::without;
    return;
  }
  const Invitation invitation = Invitation::parse(text);
  const auto back_end = std::ranges::find(means_->back_ends, invitation.back_end,
                                          [](const auto& each) { return each->name(); });
  if (back_end == means_->back_ends.end()) return end_pipe("the other machine does not have it");
  try {
    pipe_.emplace(**back_end, invitation, *intake_);
  } catch (const std::exception& error) {
    means_->log(LogLevel::warning,
                fmt::format("TensorPipe cannot use {}: {}", invitation.back_end, error.what()));
    end_pipe(fmt::format("on the other machine, {}", error.what()));
  }
}

void PipePath::on_open() {
  state_ = State::open;
  const Invitation& terms = pipe_->invitation();
  means_->log(LogLevel::debug,
              fmt::format("opened a pipe over {}, with {} lanes", terms.back_end, terms.lanes));
  unacked_.feed(*pipe_, received_);
}

void PipePath::end_pipe(const std::string& failure) {
  if (pipe_) {
    pipe_->close();
    collect();
    of_ended_pipes_.sent += pipe_->traffic().sent;
    of_ended_pipes_.received += pipe_->traffic().received;
    pipe_.reset();
  }
  news_ = {.refusal = news_.refusal};
  own_failure_ = failure;
  state_ = State::ending;
  control_.send({Note::Type::ended, std::exchange(received_, {}), failure});
  reported_ = {};
}

// When one end closes the pipe on purpose, the other may see a failure first.
void PipePath::on_ended(const Note& note) {
  if (state_ != State::ending) end_pipe(note.text);
  unacked_.acknowledge(note.counts);
  divert(unacked_.rewind());
  if (is_acceptor_ && !own_failure_.empty() && !note.text.empty()) give_up_back_end(own_failure_);
  state_ = is_acceptor_ ? State::inviting : State::opening;
  seconds_opening_ = 0;
}

void PipePath::give_up_back_end(const std::string& reason) {
  const auto& back_ends = means_->back_ends;
  const std::string& failed = back_ends.at(choice_++)->name();
  const std::string host = wire_->remote_host();
  means_->log(LogLevel::warning,
              fmt::format("TensorPipe cannot use {} with {}, and falls back to {}: {}", failed,
                          host.empty() ? "a peer on this machine" : host,
                          choice_ == back_ends.size() ? "plain TCP" : back_ends[choice_]->name(), reason));
}

void PipePath::report_received() {
  if (last_small_) return;
  control_.send({Note::Type::received, received_});
  reported_ = received_;
}

}  // namespace tensorcall::transport::pipes
