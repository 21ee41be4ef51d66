#include "transport/local_socket.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstring>

#include <tensorcall/error.h>

#include "core/os/event_loop.h"

namespace tensorcall::transport {
namespace {

using core::Descriptor;

// One packet, with room for exactly one descriptor.
struct Envelope {
  explicit Envelope(std::span<const std::byte> packet)
      : span{const_cast<std::byte*>(packet.data()), packet.size()} {}

  iovec span;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{
      .msg_iov = &span, .msg_iovlen = 1, .msg_control = control, .msg_controllen = CMSG_LEN(sizeof(int))};
};

Descriptor open_socket() {
  Descriptor socket = Descriptor::socket(AF_UNIX, SOCK_SEQPACKET);
  core::check(socket.get(), "cannot open a Unix socket");
  return socket;
}

// The leading zero byte makes the name abstract.
core::SocketAddress abstract_address(const std::string& name) {
  core::SocketAddress address;
  auto* local = reinterpret_cast<sockaddr_un*>(address.get());
  local->sun_family = AF_UNIX;
  const std::size_t length = name.copy(local->sun_path + 1, sizeof local->sun_path - 1);
  address.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  return address;
}

}  // namespace

BoundSocket bind_local() {
  BoundSocket bound{open_socket(), "tensorcall-" + core::random_hex(16)};
  const core::SocketAddress address = abstract_address(bound.name);
  core::check(::bind(bound.socket.get(), address.get(), address.size), "cannot bind a Unix socket");
  return bound;
}

Descriptor connect_local(const std::string& name) {
  Descriptor socket = open_socket();
  const core::SocketAddress address = abstract_address(name);
  if (::connect(socket.get(), address.get(), address.size) != 0) {
    if (errno != ECONNREFUSED) core::throw_system_error("cannot connect to the peer's Unix socket");
    throw NobodyListensLocally();
  }
  if (!is_same_user(socket)) throw Error("the peer runs as another user");
  return socket;
}

bool is_same_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  core::check(::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "cannot identify the peer");
  return peer.uid == ::geteuid();
}

bool send_packet(const Descriptor& socket, std::span<const std::byte> packet,
                 const Descriptor& file) noexcept {
  Envelope envelope(packet);
  if (file) {
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_len = CMSG_LEN(sizeof(int));
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    const int fd = file.get();
    std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  } else {
    envelope.message.msg_controllen = 0;
  }
  return ::sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL) == std::ssize(packet);
}

Received receive_packet(const Descriptor& socket, std::span<std::byte> packet, Descriptor& file) {
  Envelope envelope(packet);
  ssize_t size = 0;
  // A peer that left with packets unread shows as a reset, once. Its own are still to be had after that.
  do {
    size = ::recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC);
  } while (size < 0 && (errno == ECONNRESET || errno == EINTR));
  if (size <= 0) return size < 0 && errno == EAGAIN ? Received::nothing : Received::end;
  if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message); header && header->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    file = Descriptor(fd);
  }
  if (size != std::ssize(packet)) throw SerializationError("the peer sent a malformed note");
  return (envelope.message.msg_flags & MSG_CTRUNC) != 0 ? Received::packet_without_file : Received::packet;
}

}  // namespace tensorcall::transport
