#include "transport/shm/shm_connection.h"

#include <climits>
#include <cstring>

#include "core/os/futex.h"
#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

constexpr std::size_t kRingsBytes = 2 * sizeof(Ring);

Ring& ring_of(const core::Mapping& rings, int side) { return reinterpret_cast<Ring*>(rings.data())[side]; }

}  // namespace

std::unique_ptr<ShmConnection> ShmConnection::accept(SideChannel&& channel) {
  const core::Descriptor file = create_shared_file("tensorcall-rings", kRingsBytes);
  core::Mapping rings = core::Mapping::shared(file, kRingsBytes);
  for (const int side : {0, 1}) {
    std::uint64_t& salt = ring_of(rings, side).salt;
    std::memcpy(&salt, core::random_bytes(sizeof salt).data(), sizeof salt);
  }
  if (!channel.send({Note::Type::rings}, file)) {
    if (errno == ETOOMANYREFS) return nullptr;
    core::throw_system_error("cannot pass shared memory");
  }
  return std::make_unique<ShmConnection>(std::move(channel), std::move(rings), 0);
}

std::unique_ptr<ShmConnection> ShmConnection::dial(SideChannel channel) {
  core::Descriptor file;
  const auto note = channel.receive(file);
  if (!note || note->type != Note::Type::rings || !file)
    throw Error("the peer could not set up shared memory");
  core::Mapping rings = core::Mapping::shared(file, checked_size_of(file));
  if (rings.size() < kRingsBytes) throw Error("the peer's rings are too small");
  return std::make_unique<ShmConnection>(std::move(channel), std::move(rings), 1);
}

ShmConnection::ShmConnection(SideChannel channel, core::Mapping rings, int side)
    : channel_(std::move(channel)),
      rings_(std::make_shared<core::Mapping>(std::move(rings))),
      outgoing_(ring_of(*rings_, side)),
      incoming_(ring_of(*rings_, 1 - side)),
      own_word_(ring_of(*rings_, 1 - side).wake_word),
      peers_word_(ring_of(*rings_, side).wake_word) {}

// A write to the ring costs too little to be worth putting off.
bool ShmConnection::send(Frame& frame, bool /*more*/) {
  if (frame.parts.empty() && writer_.idle() && outgoing_.write_message(frame.head)) {
    if (outgoing_.must_wake_reader()) wake_peer();
    messages_.sent += sizeof(ChunkHeader) + frame.head.size();
    return true;
  }
  return writer_.send(frame, false);
}

bool ShmConnection::write_on(std::vector<Frame>& finished) { return writer_.flush(finished); }

Connection::Step ShmConnection::receive(Frame& frame, const Intake& intake) {
  if (reader_.has_work()) return read_stream(frame, intake);
  if (incoming_.has_data()) {
    const std::span<const std::byte> message = incoming_.take_message();
    if (message.empty()) return read_stream(frame, intake);
    intake.check(message.size(), 0, message.size());
    frame.head.append(message);
    if (incoming_.must_wake_writer()) wake_peer();
    messages_.received += sizeof(ChunkHeader) + message.size();
    return Step::frame;
  }
  // What the peer wrote before it left has been read by now.
  if (channel_.closed()) throw PeerLostError("the peer closed the connection");
  return Step::idle;
}

Connection::Step ShmConnection::read_stream(Frame& frame, const Intake& intake) {
  reader_.expect_bytes();
  return reader_.receive(frame, intake);
}

Connection::Wakeup ShmConnection::arm(const Waker& /*waker*/) {
  const bool can_read = !incoming_.sleep() || reader_.has_work() || channel_.closed();
  const bool can_write = !writer_.idle() && !outgoing_.sleep();
  return {.now = can_read || can_write,
          .descriptor = channel_.descriptor(),
          .readable = true,
          .is_drained = channel_.is_drained()};
}

// The socket stays watched: that costs nothing while nobody rings, and it is how the peer's end shows.
Connection::Wakeup ShmConnection::disarm() {
  incoming_.stay_awake();
  return {.descriptor = channel_.descriptor(), .readable = true, .is_drained = channel_.is_drained()};
}

Connection::Traffic ShmConnection::traffic() const {
  return {writer_.bytes_written() + messages_.sent, reader_.bytes_read() + messages_.received};
}

Connection::WakeWord ShmConnection::wake_word() { return {rings_, &own_word_}; }

// A doorbell that does not fit in the socket is not needed: the socket is readable already.
[[gnu::hot]] void ShmConnection::wake_peer() noexcept {
  if (peers_word_.exchange(0) != 0) return core::futex_wake(peers_word_, INT_MAX, core::Futex::shared);
  channel_.send({Note::Type::doorbell});
}

std::size_t ShmConnection::write(std::span<const iovec> spans) {
  const std::size_t size = outgoing_.write(spans);
  if (size != 0 && outgoing_.must_wake_reader()) wake_peer();
  return size;
}

std::size_t ShmConnection::read(std::span<const iovec> spans) {
  const std::size_t size = incoming_.read(spans);
  if (incoming_.must_wake_writer()) wake_peer();
  return size;
}

}  // namespace tensorcall::transport
