#include "transport/shm/side_channel.h"

#include <sys/socket.h>

#include <cstring>

#include <tensorcall/error.h>

namespace tensorcall::transport {
namespace {

// One note, with room for exactly one descriptor.
struct Envelope {
  explicit Envelope(Note& note) : span{&note, sizeof note} {}

  iovec span;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr message{
      .msg_iov = &span, .msg_iovlen = 1, .msg_control = control, .msg_controllen = CMSG_LEN(sizeof(int))};
};

}  // namespace

bool SideChannel::send(Note note, const core::Descriptor& file) noexcept {
  Envelope envelope(note);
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
  return ::sendmsg(socket_.get(), &envelope.message, MSG_NOSIGNAL) == sizeof note;
}

std::optional<Note> SideChannel::receive(core::Descriptor& file) {
  Note note;
  Envelope envelope(note);
  ssize_t size = 0;
  // A peer that left with notes unread shows as a reset, once. Its own notes are still to be had after that.
  do {
    size = ::recvmsg(socket_.get(), &envelope.message, MSG_CMSG_CLOEXEC);
  } while (size < 0 && (errno == ECONNRESET || errno == EINTR));
  if (size <= 0) {
    closed_ = size == 0 || errno != EAGAIN;
    return std::nullopt;
  }
  if (const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message); header && header->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    file = core::Descriptor(fd);
  }
  if ((envelope.message.msg_flags & MSG_CTRUNC) != 0) {
    throw Error("cannot take the peer's shared memory: this process is out of descriptors (see ulimit -n)");
  }
  if (size != sizeof note) throw SerializationError("the peer sent a malformed note");
  return note;
}

}  // namespace tensorcall::transport
