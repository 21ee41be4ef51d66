#include "transport/shm/side_channel.h"

#include <tensorcall/error.h>

#include "transport/local_socket.h"

namespace tensorcall::transport {

bool SideChannel::send(Note note, const core::Descriptor& file) noexcept {
  return send_packet(socket_, std::as_bytes(std::span(&note, 1)), file);
}

std::optional<Note> SideChannel::receive(core::Descriptor& file) {
  Note note;
  const Received received = receive_packet(socket_, std::as_writable_bytes(std::span(&note, 1)), file);
  is_drained_ = received != Received::packet;
  if (received == Received::packet) return note;
  if (received == Received::packet_without_file)
    throw Error(std::string("cannot take the peer's shared memory: ") + kOutOfDescriptors);
  closed_ = received == Received::end;
  return std::nullopt;
}

}  // namespace tensorcall::transport
