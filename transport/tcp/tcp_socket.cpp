#include "transport/tcp/tcp_socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>

#include "core/os/event_loop.h"

namespace tensorcall::transport {
namespace {

msghdr message_of(std::span<const iovec> spans) {
  return {.msg_iov = const_cast<iovec*>(spans.data()), .msg_iovlen = spans.size()};
}

std::size_t moved(ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  if (errno == EAGAIN || errno == EINTR) return 0;
  throw PeerLostError(core::error_text(errno));
}

// `ask` is getsockname or getpeername.
std::string host_of(const core::Descriptor& socket, decltype(::getsockname)* ask) {
  core::SocketAddress address;
  std::array<char, NI_MAXHOST> text{};
  if (ask(socket.get(), address.get(), &address.size) != 0 ||
      ::getnameinfo(address.get(), address.size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0) {
    return {};
  }
  std::string host = text.data();
  // A socket that listens on both families shows its IPv4 addresses in this form.
  if (host.starts_with("::ffff:") && host.find('.') != std::string::npos) host.erase(0, host.rfind(':') + 1);
  return host.starts_with("127.") || host == "::1" ? std::string() : host;
}

}  // namespace

TcpSocket::TcpSocket(core::Descriptor socket) : socket_(std::move(socket)) {
  // The writer coalesces by itself, and knows when nothing more is coming.
  const int on = 1;
  core::check(::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on),
              "cannot set TCP_NODELAY");
  // A small frame overtakes only what the socket has not taken yet. Bytes in flight do not count here, so a
  // long, fast path stays full. A whole chunk still goes in one write.
  const int most_unsent = (1024 + 128) << 10;
  ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &most_unsent, sizeof most_unsent);
  // Loopback has no congestion, and a default that paces, such as BBR, only leaves it idle.
  constexpr std::string_view kUnpaced = "reno";
  if (remote_host().empty())
    ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
}

std::string TcpSocket::local_host() const { return host_of(socket_, ::getsockname); }
std::string TcpSocket::remote_host() const { return host_of(socket_, ::getpeername); }

[[gnu::hot]] std::size_t TcpSocket::write(std::span<const iovec> spans) {
  if (spans.size() == 1)
    return moved(::send(socket_.get(), spans[0].iov_base, spans[0].iov_len, MSG_NOSIGNAL));
  const msghdr message = message_of(packed_.for_writing(spans));
  return moved(::sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
}

[[gnu::hot]] std::size_t TcpSocket::read(std::span<const iovec> spans) {
  // Polling makes this call over and over, and the plain form is the cheaper one.
  const ssize_t result =
      spans.size() == 1 ? ::recv(socket_.get(), spans[0].iov_base, spans[0].iov_len, 0) : read_ranges(spans);
  if (result == 0) throw PeerLostError("the peer closed the connection");
  // Counting only the first range errs on the safe side.
  is_drained_ = result < 0 ? errno == EAGAIN : static_cast<std::size_t>(result) < spans[0].iov_len;
  return moved(result);
}

ssize_t TcpSocket::read_ranges(std::span<const iovec> spans) {
  msghdr message = message_of(packed_.for_reading(spans));
  const ssize_t result = ::recvmsg(socket_.get(), &message, 0);
  if (result > 0) packed_.scatter(spans, static_cast<std::size_t>(result));
  return result;
}

}  // namespace tensorcall::transport
