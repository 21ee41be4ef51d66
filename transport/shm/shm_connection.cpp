#include "transport/shm/shm_connection.h"

#include <algorithm>
#include <climits>
#include <cstring>

#include "core/os/futex.h"
#include "transport/shm/shared_file.h"

namespace tensorcall::transport {
namespace {

// Bounds the work in one call, and so the wait of a small frame. The margin lets a tensor of a round size
// go in one step together with its headers.
constexpr std::size_t kCopyStep = (std::size_t{1} << 20) + (std::size_t{64} << 10);
constexpr std::size_t kRingsBytes = 2 * sizeof(Ring);

Ring& ring_of(const core::Mapping& rings, int side) { return reinterpret_cast<Ring*>(rings.data())[side]; }

}  // namespace

std::unique_ptr<Connection> ShmConnection::accept(SideChannel&& channel,
                                                  std::shared_ptr<SharedMemory> memory) {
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
  return std::make_unique<ShmConnection>(std::move(channel), std::move(rings), 0, std::move(memory));
}

std::unique_ptr<Connection> ShmConnection::dial(SideChannel channel, std::shared_ptr<SharedMemory> memory) {
  core::Descriptor file;
  const auto note = channel.receive(file);
  if (!note || note->type != Note::Type::rings || !file)
    throw Error("the peer could not set up shared memory");
  core::Mapping rings = core::Mapping::shared(file, checked_size_of(file));
  if (rings.size() < kRingsBytes) throw Error("the peer's rings are too small");
  return std::make_unique<ShmConnection>(std::move(channel), std::move(rings), 1, std::move(memory));
}

ShmConnection::ShmConnection(SideChannel channel, core::Mapping rings, int side,
                             std::shared_ptr<SharedMemory> memory)
    : channel_(std::move(channel)),
      rings_(std::make_shared<core::Mapping>(std::move(rings))),
      memory_(std::move(memory)),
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
  return Placement::applies_to(frame) ? place(frame) : writer_.send(frame, false);
}

bool ShmConnection::place(Frame& frame) {
  Placement placement(frame, *arenas_, exporter_);
  bytes_copied_ += placement.bytes_copied_earlier();
  bytes_copied_ += placement.copy(kCopyStep, memory_->copier);
  if (placement.done()) return writer_.send(frame, false, placement.commit());
  copying_.push_back({std::move(frame), std::move(placement)});
  return false;
}

bool ShmConnection::flush(std::vector<Frame>& finished) {
  return !has_nothing_to_write() && write_on(finished);
}

bool ShmConnection::write_on(std::vector<Frame>& finished) {
  for (; !detached_.empty(); detached_.pop_back()) finished.push_back(std::move(detached_.back()));
  if (copying_.empty()) return !writer_.idle() && writer_.flush(finished);
  Placement& placement = copying_.front().placement;
  bytes_copied_ += placement.copy(kCopyStep, memory_->copier);
  if (placement.done()) send_copied(copying_.begin(), finished);
  writer_.flush(finished);
  return true;
}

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
  if (importer_.has_forgotten()) importer_.drop_forgotten();
  // What the peer wrote before it left has been read by now.
  if (channel_.closed()) throw PeerLostError("the peer closed the connection");
  return Step::idle;
}

Connection::Step ShmConnection::read_stream(Frame& frame, const Intake& intake) {
  reader_.expect_bytes();
  return reader_.receive(frame, intake);
}

void ShmConnection::detach(std::uint64_t ticket) {
  while (!detach_some(ticket)) {
  }
}

bool ShmConnection::detach_some(std::uint64_t ticket) {
  const auto copying = find(ticket);
  if (copying == copying_.end()) return writer_.detach_some(ticket);
  bytes_copied_ += copying->placement.copy(kCopyStep, memory_->copier);
  if (copying->placement.done()) send_copied(copying, detached_);
  return false;
}

bool ShmConnection::cancel(std::uint64_t ticket, std::vector<Frame>& finished) {
  const auto copying = find(ticket);
  if (copying == copying_.end()) return writer_.cancel(ticket, finished);
  finished.push_back(std::move(copying->frame));
  copying_.erase(copying);
  return true;
}

Connection::Wakeup ShmConnection::arm(const Waker& /*waker*/) {
  const bool can_read =
      !incoming_.sleep() || reader_.has_work() || channel_.closed() || importer_.has_forgotten();
  const bool can_write = !copying_.empty() || !detached_.empty() || (!writer_.idle() && !outgoing_.sleep());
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

void ShmConnection::trim() {
  writer_.trim();
  importer_.trim();
  if (writer_.idle() && copying_.empty()) exporter_.trim();
}

Connection::Allocator ShmConnection::send_allocator() {
  return std::bind_front(&SendArenas::allocate, arenas_);
}

Connection::Traffic ShmConnection::traffic() const {
  return {writer_.bytes_written() + messages_.sent + bytes_copied_,
          reader_.bytes_read() + messages_.received + importer_.bytes_received()};
}

Connection::WakeWord ShmConnection::wake_word() { return {rings_, &own_word_}; }

// A doorbell that does not fit in the socket is not needed: the socket is readable already.
void ShmConnection::wake_peer() noexcept {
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

std::list<ShmConnection::Copying>::iterator ShmConnection::find(std::uint64_t ticket) {
  return std::find_if(copying_.begin(), copying_.end(),
                      [&](const Copying& copying) { return copying.frame.ticket == ticket; });
}

void ShmConnection::send_copied(std::list<Copying>::iterator copied, std::vector<Frame>& finished) {
  if (writer_.send(copied->frame, false, copied->placement.commit()))
    finished.push_back(std::move(copied->frame));
  copying_.erase(copied);
}

}  // namespace tensorcall::transport
