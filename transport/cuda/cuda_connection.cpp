#include "transport/cuda/cuda_connection.h"

#include "core/device/device_parts.h"

namespace tensorcall::transport::cuda {

CudaConnection::~CudaConnection() {
  if (halves_) halves_->inbox->close();
}

bool CudaConnection::send(Frame& frame, bool more) {
  if (!core::has_device_parts(frame)) return wire_->send(frame, more);
  halves().sender.send(frame);
  return false;
}

bool CudaConnection::flush(std::vector<Frame>& finished) {
  if (!halves_) return wire_->flush(finished);
  halves_->inbox->run_posted();
  halves_->receiver.flush();
  const bool moved = wire_.flush(finished);
  return halves_->sender.flush(finished) || moved;
}

Connection::Step CudaConnection::receive(Frame& frame, const Intake& intake) {
  if (halves_ && halves_->receiver.has_frame()) {
    frame = halves_->receiver.take_frame();
    return Step::frame;
  }
  const Step step = halves_ ? halves_->receiver.read(frame, intake) : wire_->receive(frame, intake);
  return step == Step::frame && is_note(frame) ? on_note(frame, intake) : step;
}

void CudaConnection::detach(std::uint64_t ticket) {
  halves_ && halves_->sender.holds(ticket) ? halves_->sender.detach(ticket) : wire_->detach(ticket);
}

bool CudaConnection::detach_some(std::uint64_t ticket) {
  return halves_ && halves_->sender.holds(ticket) ? Connection::detach_some(ticket)
                                                  : wire_->detach_some(ticket);
}

bool CudaConnection::cancel(std::uint64_t ticket, std::vector<Frame>& finished) {
  return halves_ && halves_->sender.holds(ticket) ? halves_->sender.cancel(ticket, finished)
                                                  : wire_->cancel(ticket, finished);
}

Connection::Wakeup CudaConnection::arm(const Waker& waker) {
  Wakeup wakeup = wire_->arm(waker);
  if (!halves_) return wakeup;
  wakeup.now |= halves_->inbox->arm(waker) || halves_->receiver.has_frame();
  wakeup.now |= halves_->sender.arm(waker);
  return wakeup;
}

void CudaConnection::halt() noexcept {
  if (halves_) halves_->sender.halt();
  wire_->halt();
}

CudaConnection::Halves& CudaConnection::halves() {
  if (!halves_) halves_ = std::make_unique<Halves>(wire_, config_);
  return *halves_;
}

Connection::Step CudaConnection::on_note(Frame& frame, const Intake& intake) {
  Frame note = std::exchange(frame, {});
  if (NoteReader reader(note); reader.type() >= NoteType::door) {
    halves().sender.on_note(reader);
  } else {
    halves().receiver.on_note(std::move(note), intake);
  }
  return halves_->receiver.has_frame() ? receive(frame, intake) : Step::progress;
}

}  // namespace tensorcall::transport::cuda
