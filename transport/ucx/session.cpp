#include "transport/ucx/session.h"

#include <cstring>
#include <limits>

#include <fmt/core.h>

#include <tensorcall/detail/escaping.h>
#include <tensorcall/error.h>

namespace tensorcall::transport::ucx {
namespace {

using SteadyClock = std::chrono::steady_clock;

// Up to here a frame's buffers are copied into its record.
constexpr std::size_t kLargestWhole = std::size_t{64} << 10;
// Records are acknowledged by those that go the other way, or else after this much.
constexpr std::uint64_t kRecordsPerAck = 64;
constexpr std::uint64_t kBytesPerAck = std::uint64_t{256} << 10;
// While a worker is open the socket is nearly always silent, and reading it would slow each poll.
constexpr int kPollsPerTcpRead = 256;
// A live peer takes a window of pieces in about this time, which is also about what a new worker costs.
constexpr std::chrono::milliseconds kRecallTimeout{10};
constexpr std::chrono::seconds kOpeningTimeout{20};
constexpr int kMostFailedOpenings = 3;
constexpr int kMostFailuresWithCuda = 3;

constexpr PacketHeader kProbe{.kind = PacketHeader::Kind::probe};
constexpr PacketHeader kProbeWithCuda{.kind = PacketHeader::Kind::probe, .has_cuda = 1};

// The limits for a packet that travels as a frame. The inbox holds what is in it to the exact ones.
Intake for_packets(const Limits& limits) {
  constexpr std::uint64_t kHuge = std::numeric_limits<std::uint64_t>::max() / 16;
  return {{.max_message_bytes = std::min<std::uint64_t>(limits.max_metadata_bytes, kHuge) +
                                std::min<std::uint64_t>(limits.max_tensors, kHuge) * sizeof(std::uint64_t) +
                                2 * kLargestPiece,
           .max_metadata_bytes = sizeof(PacketHeader),
           .max_tensors = 1}};
}

}  // namespace

// A large frame waits for `flush`, since a caller who is going to `detach` it does so straight away.
bool Session::send(Frame& frame) {
  if (frame.size() - frame.head.size() > kLargestWhole) {
    outbox_.add(std::move(frame));
    return false;
  }
  send_record(Kind::whole, describe(frame, true));
  return true;
}

bool Session::flush(std::vector<Frame>& finished) {
  if (pending_ ? pending_->is_ready() : state_ == State::no_worker && !ending_) make_worker();
  while (can_send_piece()) {
    auto [opening, piece] = outbox_.next();
    if (opening.size() != 0) send_record(Kind::open, std::move(opening));
    piece->header.records = records_sent_;
    if (state_ == State::open) {
      if (piece->on_gpu != nullptr && !carries_device_memory()) piece->make_copy();
      worker_->send(piece->header, piece->bytes(), !piece->is_packed,
                    piece->on_gpu != nullptr ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST);
    } else {
      piece->make_copy();
      send_by_tcp(piece->header, piece->copy);
    }
    has_moved_ = true;
  }
  if (outbox_.has_finished()) outbox_.take_finished(finished);
  try {
    std::vector<Frame> written;
    if (!ending_ && tcp_.flush(written)) has_moved_ = true;
  } catch (const PeerLostError&) {
    // Reading finds the end too, after what the peer had sent.
    expect_tcp();
  }
  return std::exchange(has_moved_, false);
}

Connection::Step Session::receive(Frame& frame, const Intake& intake) {
  using Step = Connection::Step;
  bool has_heard = false;
  if (!inbox_.has_work()) {
    has_heard = poll_worker();
    if (!has_heard && !ending_ && (state_ != State::open || --polls_until_tcp_ < 0))
      has_heard = poll_tcp(intake);
  }
  bool has_frame = inbox_.take(frame, intake);
  if (inbox_.awaits_pieces()) {
    const ucs_status_t status = inbox_.check_pieces();
    if (status != UCS_OK) on_worker_failure(status);
    has_heard = has_heard || inbox_.piece_bytes() != piece_bytes_told_;
    has_frame = has_frame || inbox_.take(frame, intake);
  }
  acknowledge_if_due();
  if (has_frame) return Step::frame;
  if (has_heard) return Step::progress;
  if (ending_ && !inbox_.has_work()) std::rethrow_exception(ending_);
  return Step::idle;
}

// Only the end of the worker takes a piece back from it, so a peer that is reading gets a moment to finish.
bool Session::detach_some(std::uint64_t ticket) {
  if (outbox_.copy_some(ticket)) return false;
  if (!outbox_.is_lent(ticket)) return true;
  if (outbox_.time_recalled(ticket) < kRecallTimeout) {
    poll_worker();
  } else {
    renew_worker();
  }
  return false;
}

bool Session::cancel(std::uint64_t ticket, std::vector<Frame>& finished) {
  if (!outbox_.can_drop(ticket)) return false;
  if (const auto end = outbox_.cut_off(ticket))
    send_record(Kind::abort, Buffer::copy_of(std::as_bytes(std::span(&*end, 1))));
  while (!detach_some(ticket)) {
  }
  finished.push_back(outbox_.drop(ticket));
  return true;
}

void Session::trim() {
  if (untold_bytes_ != 0) send_record(Kind::ack, {});
  if (state_ == State::opening && worker_->is_connected() && SteadyClock::now() > opening_deadline_)
    give_up(fmt::format("nothing has come through in {} s", kOpeningTimeout.count()));
}

Connection::Traffic Session::traffic() const noexcept {
  return {record_bytes_sent_ + outbox_.bytes_sent(), inbox_.bytes_received()};
}

std::vector<std::string> Session::lanes() const {
  std::vector<std::string> names = state_ == State::open ? worker_->lanes() : std::vector<std::string>();
  if (carries_device_memory()) names.emplace_back("cuda");
  return names;
}

bool Session::arm(const Connection::Waker& waker) {
  if (pending_) pending_->set_waker(waker);
  if (pending_ ? pending_->is_ready() : state_ == State::no_worker) return false;
  if (worker_ && !(worker_->arm() && worker_->arrivals().empty() && worker_->status() == UCS_OK))
    return false;
  return !ending_ && !inbox_.has_work() && !outbox_.has_finished() && !can_send_piece();
}

// The socket outlives us in the kernel, so it delivers the records that the worker may not have.
void Session::close() noexcept {
  try {
    if (state_ != State::given_up) give_up({});
  } catch (const std::exception&) {
    // The worker is gone, and the peer will see the socket close.
    return;
  }
}

bool Session::can_send_piece() const noexcept {
  return (state_ == State::open || state_ == State::given_up) && outbox_.can_send();
}

PacketHeader Session::acknowledging(Kind kind, std::uint64_t position) noexcept {
  untold_bytes_ = 0;
  return {.kind = kind,
          .position = position,
          .records = records_told_ = inbox_.records(),
          .piece_bytes = piece_bytes_told_ = inbox_.piece_bytes()};
}

void Session::send_record(Kind kind, Buffer payload) {
  const PacketHeader header = acknowledging(kind, records_sent_++);
  if (kind != Kind::ack) record_bytes_sent_ += sizeof header + payload.size();
  if (state_ != State::open) return send_by_tcp(header, std::move(payload));
  const Packet& kept = unacknowledged_.emplace_back(Packet{header, std::move(payload)});
  worker_->send(kept.header, kept.payload.bytes(), false);
}

void Session::send_by_tcp(const PacketHeader& header, Buffer payload) {
  if (ending_) return;
  Frame frame;
  frame.head.append(std::as_bytes(std::span(&header, 1)));
  frame.parts.push_back({std::move(payload)});
  try {
    tcp_.send(frame, false);
  } catch (const PeerLostError&) {
    expect_tcp();
  }
}

void Session::acknowledge_if_due() {
  if (inbox_.piece_bytes() != piece_bytes_told_ || inbox_.records() - records_told_ >= kRecordsPerAck ||
      untold_bytes_ >= kBytesPerAck) {
    send_record(Kind::ack, {});
  }
}

// Returns whether a packet has come.
bool Session::poll_worker() {
  if (!worker_) return false;
  std::vector<Arrival>& arrivals = worker_->arrivals();
  if (arrivals.empty() && worker_->progress() && (!outbox_.empty() || inbox_.awaits_pieces()))
    has_moved_ = true;
  if (worker_->status() != UCS_OK) {
    on_worker_failure(worker_->status());
    return false;
  }
  if (arrivals.empty()) return false;
  for (Arrival& arrival : arrivals) on_arrival(std::move(arrival));
  arrivals.clear();
  continue_opening();
  return true;
}

bool Session::poll_tcp(const Intake& intake) {
  Frame frame;
  Connection::Step step = Connection::Step::idle;
  try {
    step = tcp_.receive(frame, for_packets(intake.limits));
  } catch (const PeerLostError&) {
    ending_ = std::current_exception();
    return poll_worker();
  }
  if (step == Connection::Step::idle) polls_until_tcp_ = kPollsPerTcpRead;
  if (step != Connection::Step::frame) return step == Connection::Step::progress;
  if (frame.head.size() != sizeof(PacketHeader) || frame.parts.size() != 1)
    throw SerializationError("the peer does not speak the ucx transport");
  Packet packet{.payload = std::move(frame.parts[0].buffer)};
  std::memcpy(&packet.header, frame.head.data(), sizeof packet.header);
  const Kind kind = packet.header.kind;
  if (kind == Kind::address || kind == Kind::give_up) {
    // So a new worker never gets a piece that the peer has, whose acknowledgement would free it too soon.
    outbox_.acknowledge(packet.header.piece_bytes);
    kind == Kind::address ? on_address(packet) : on_give_up(packet);
  } else {
    on_arrival({std::move(packet)});
  }
  return true;
}

void Session::on_arrival(Arrival arrival) {
  const PacketHeader& header = arrival.packet.header;
  if (header.kind == Kind::probe) {
    is_probed_ = true;
    peer_has_cuda_ = header.has_cuda != 0;
    return;
  }
  if (header.kind != Kind::piece) {
    while (!unacknowledged_.empty() && unacknowledged_.front().header.position < header.records)
      unacknowledged_.pop_front();
    outbox_.acknowledge(header.piece_bytes);
    untold_bytes_ += arrival.packet.payload.size();
  }
  inbox_.add(std::move(arrival));
}

void Session::on_address(const Packet& packet) {
  if (state_ == State::given_up || packet.header.position < generation_) return;
  if (packet.header.position > generation_) {
    renew_worker();
    generation_ = packet.header.position;
  }
  if (peer_address_.size() != 0) throw SerializationError("the peer sent its address twice");
  peer_address_ = packet.payload;
  continue_opening();
}

// Each side warns once it has the other's word, so a peer that has only died is not taken for a fault of UCX.
void Session::on_give_up(const Packet& packet) {
  const std::string theirs(reinterpret_cast<const char*>(packet.payload.data()), packet.payload.size());
  if (state_ != State::given_up) give_up(theirs);
  if (reason_.empty()) return;
  const std::string host = tcp_.remote_host();
  log_(LogLevel::warning, fmt::format("UCX cannot be used with {}, so calls go by TCP: {}",
                                      host.empty() ? "a peer on this machine" : host,
                                      detail::escaped(std::exchange(reason_, {}))));
}

// Starts making one, or takes the one that is ready.
void Session::make_worker() {
  Buffer address;
  try {
    if (!pending_) return static_cast<void>(pending_.emplace(tcp_.local_host(), epoll_));
    if (state_ == State::given_up) return pending_.reset();
    worker_ = pending_->take();
    address = worker_->address();
  } catch (const std::exception& error) {
    pending_.reset();
    return give_up(error.what());
  }
  pending_.reset();
  state_ = State::opening;
  send_by_tcp(acknowledging(Kind::address, generation_), std::move(address));
  continue_opening();
}

// The side that was dialled waits for the probe, and then takes over the endpoint that has brought it. If
// both connect at once and are cut off meanwhile, UCX 1.13 aborts.
void Session::continue_opening() {
  if (state_ != State::opening || peer_address_.size() == 0) return;
  if (!worker_->is_connected()) {
    opening_deadline_ = SteadyClock::now() + kOpeningTimeout;
    if (!has_dialled_ && !is_probed_) return;
    try {
      worker_->connect(peer_address_);
    } catch (const Error& error) {
      return count_failed_opening(error.what());
    }
    worker_->send(offers_cuda() ? kProbeWithCuda : kProbe, {}, false);
  }
  if (!is_probed_) return;
  state_ = State::open;
  failed_openings_ = 0;
  inbox_.allow_gpu(carries_device_memory());
}

void Session::destroy_worker(State next) {
  const std::vector<Buffer> being_written = inbox_.forget_pieces();
  inbox_.allow_gpu(false);
  worker_.reset();
  state_ = next;
  is_probed_ = false;
  peer_address_ = {};
  outbox_.rewind();
  for (Packet& record : std::exchange(unacknowledged_, {}))
    send_by_tcp(record.header, std::move(record.payload));
}

void Session::renew_worker() {
  destroy_worker(State::no_worker);
  ++generation_;
}

// This is also how a peer that renews its worker is seen first, so one failure means nothing.
void Session::on_worker_failure(ucs_status_t status) {
  const char* const reason = api().ucs_status_string(status);
  if (state_ != State::open) return count_failed_opening(reason);
  const int failures = std::max(sending_failures_.add(outbox_.position_if_on_gpu()),
                                receiving_failures_.add(inbox_.position_if_on_gpu()));
  if (failures >= kMostFailuresWithCuda && !std::exchange(has_cuda_failed_, true))
    log_(LogLevel::warning,
         fmt::format("UCX fails with GPU memory, so CUDA tensors go through the host: {}", reason));
  renew_worker();
}

void Session::count_failed_opening(const std::string& reason) {
  ++failed_openings_ < kMostFailedOpenings ? renew_worker() : give_up(reason);
}

void Session::give_up(const std::string& reason) {
  destroy_worker(State::given_up);
  reason_ = reason;
  send_by_tcp(acknowledging(Kind::give_up, 0), Buffer::copy_of(std::as_bytes(std::span(reason))));
}

}  // namespace tensorcall::transport::ucx
