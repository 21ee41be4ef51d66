#include "transport/lanes/lane.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <climits>
#include <thread>

#include "core/os/system.h"

namespace tensorcall::transport::lanes {
namespace {

constexpr std::uint64_t kAny = UINT64_MAX;
constexpr std::uint64_t kStripeTicket = 1;
// A lane takes no more than it is about to send, since what it has taken cannot go to a faster one.
constexpr int kMostUnsent = 256 << 10;

void set_tcp_option(int descriptor, int option, int value) noexcept {
  ::setsockopt(descriptor, IPPROTO_TCP, option, &value, sizeof value);
}

}  // namespace

// No heartbeat runs here, so it is the kernel that notices a lane whose packets vanish.
Lane::Lane(std::unique_ptr<Connection> connection, std::shared_ptr<Exchange> exchange,
           std::shared_ptr<void> permit, Duration timeout)
    : exchange_(std::move(exchange)),
      name_("tcp " + connection->remote_host()),
      connection_(std::move(connection)),
      permit_(std::move(permit)) {
  const std::int64_t milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  set_tcp_option(socket_, TCP_NOTSENT_LOWAT, kMostUnsent);
  if (milliseconds < INT_MAX) set_tcp_option(socket_, TCP_USER_TIMEOUT, static_cast<int>(milliseconds));
  say(Message::Type::hello);
}

void Lane::detach(std::uint64_t id) {
  if (const std::uint64_t current = reads_from_; current != id && current != kAny) return;
  const auto lock = lock_ahead_of_thread();
  if (connection_ && writing_ && writing_->id == id) connection_->detach(kStripeTicket);
}

void Lane::close() noexcept {
  const auto lock = lock_ahead_of_thread();
  end();
}

// A busy lane's thread would win the mutex back every time.
std::unique_lock<std::mutex> Lane::lock_ahead_of_thread() noexcept {
  ++threads_ahead_;
  std::unique_lock lock(mutex_);
  --threads_ahead_;
  return lock;
}

// A lane that has carried nothing has lost nothing.
bool Lane::step(pollfd& wanted) noexcept {
  while (threads_ahead_ != 0) std::this_thread::yield();
  const std::lock_guard lock(mutex_);
  const bool is_ready = std::exchange(wanted, {.fd = -1}).revents != 0;
  if (!connection_) return false;
  try {
    if (is_ready) connection_->on_ready();
    const bool may_read = read();
    const bool may_write = write();
    const Connection::Wakeup wakeup = connection_->arm({});
    const bool listens = !has_heard_bye_ && (!reading_ || destination_);
    wanted.events = static_cast<short>((listens ? POLLIN : 0) | (wakeup.writable ? POLLOUT : 0));
    if (wanted.events != 0) wanted.fd = socket_;
    if (state_ != State::parting || !has_heard_bye_ || wakeup.writable)
      return may_write || (listens && (may_read || wakeup.now));
    wanted = {.fd = socket_, .events = POLLIN};
    if (!has_peer_finished()) return false;
  } catch (const std::exception& error) {
    if (has_carried_) exchange_->fail(std::string("a lane of the connection has failed: ") + error.what());
  }
  wanted.fd = -1;
  end();
  exchange_->tell();
  return false;
}

// Several lanes can overrun a short queue in this machine's own network stack. If that drops a packet of a
// flow with nothing else in flight, the kernel waits 200 ms before it tries again. Setting TCP_NODELAY makes
// it try at once, within the congestion window.
bool Lane::retry_unsent() noexcept {
  const std::lock_guard lock(mutex_);
  if (!connection_ || connection_->traffic().sent == known_sent_) return false;
  if (int unsent = 0; ::ioctl(socket_, SIOCOUTQNSD, &unsent) != 0 || unsent == 0) {
    known_sent_ = connection_->traffic().sent;
    return false;
  }
  set_tcp_option(socket_, TCP_NODELAY, 1);
  return true;
}

// Returns whether there may be more to read at once.
bool Lane::read() {
  static const Intake kForMessages{{.max_message_bytes = sizeof(Message), .max_tensors = 0}};
  Frame frame;
  if (!reading_ && !has_heard_bye_) {
    if (connection_->receive(frame, kForMessages) != Connection::Step::frame) return false;
    on_message(Message::of(std::exchange(frame, {})));
    if (!reading_) return true;
  }
  if (!reading_ || (!destination_ && !(destination_ = exchange_->arrivals.find(reading_->id)))) return false;
  const auto place = [this](std::size_t size, Device /*device*/) {
    Buffer buffer = destination_->at(reading_->offset + std::exchange(placed_, placed_ + size), size);
    require_sound(buffer.size() == size);
    return buffer;
  };
  const Intake intake{
      {.max_message_bytes = reading_->size, .max_metadata_bytes = 0, .max_tensors = reading_->size}, place};
  const Connection::Step step = connection_->receive(frame, intake);
  if (step != Connection::Step::frame) return step == Connection::Step::progress;
  const Message stripe = *std::exchange(reading_, {});
  require_sound(std::exchange(placed_, 0) == stripe.size);
  // Whoever gets the frame must be alone with its memory.
  frame = {};
  destination_ = nullptr;
  exchange_->count(exchange_->received, stripe, exchange_->arrivals.on_landed(stripe));
  return true;
}

void Lane::on_message(const Message& message) {
  if (message.type == Message::Type::stripe) {
    has_carried_ = true;
    reading_ = message;
  } else if (message.type == Message::Type::bye) {
    wants_to_part_ = has_heard_bye_ = true;
  } else {
    require_sound(message.type == Message::Type::hello);
    if (state_ == State::greeting) state_ = State::open;
    exchange_->tell();
  }
}

// Returns whether there may be more to write at once. A stripe's message leaves in one write with its bytes.
bool Lane::write() {
  bool is_written = false;
  if (!writing_ && wants_to_part_ && state_.exchange(State::parting) != State::parting) {
    say(Message::Type::bye);
    exchange_->tell();
  } else if (!writing_ && state_ == State::open) {
    reads_from_ = kAny;
    std::optional<Stripe> stripe = exchange_->departures.take_stripe();
    reads_from_ = stripe ? stripe->message.id : 0;
    if (stripe) {
      has_carried_ = true;
      writing_ = stripe->message;
      Frame message = writing_->to_frame();
      connection_->send(message, true);
      stripe->bytes.ticket = kStripeTicket;
      is_written = connection_->send(stripe->bytes, false);
    }
  }
  std::vector<Frame> finished;
  connection_->flush(finished);
  if (!is_written && finished.empty()) return false;
  finished.clear();
  reads_from_ = 0;
  const Message stripe = *std::exchange(writing_, {});
  exchange_->count(exchange_->sent, stripe, exchange_->departures.on_written(stripe));
  return true;
}

// An end shuts its socket down once it has read the other's bye. So that proves that every stripe has
// arrived.
bool Lane::has_peer_finished() {
  if (!std::exchange(has_finished_, true)) ::shutdown(socket_, SHUT_WR);
  char byte = 0;
  const ssize_t result = ::recv(socket_, &byte, 1, 0);
  if (result < 0 && errno != EAGAIN && errno != EINTR) throw PeerLostError(core::error_text(errno));
  return result == 0;
}

void Lane::say(Message::Type type) {
  Frame frame = Message{.type = type}.to_frame();
  connection_->send(frame, false);
}

void Lane::end() noexcept {
  connection_ = nullptr;
  permit_ = nullptr;
  destination_ = nullptr;
  state_ = State::ended;
}

}  // namespace tensorcall::transport::lanes
