#include "tests/security/wire.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cstring>

#include "serde/control/control.h"
#include "transport/stream/byte_stream.h"

// The linker sends this program's own calls of `connect` to the second, and the first to the C library.
extern "C" int real_connect(int, const sockaddr*, socklen_t) asm("__real_connect");
extern "C" int wrapped_connect(int, const sockaddr*, socklen_t) asm("__wrap_connect");

namespace tensorcall::test {
namespace {

using transport::ChunkHeader;

std::atomic<Wiretap*> wiretap{nullptr};

sockaddr_in loopback(int port) {
  return {.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

int connect_to(int socket, int port) {
  const sockaddr_in address = loopback(port);
  return real_connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address);
}

Socket open_socket() { return Socket(core::Descriptor(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0))); }

}  // namespace

Socket::Socket(core::Descriptor descriptor) : descriptor_(std::move(descriptor)) {
  core::check(get(), "no socket");
  const timeval wait_limit{std::chrono::duration_cast<std::chrono::seconds>(kWaitLimit).count()};
  ::setsockopt(get(), SOL_SOCKET, SO_RCVTIMEO, &wait_limit, sizeof wait_limit);
  ::setsockopt(get(), SOL_SOCKET, SO_SNDTIMEO, &wait_limit, sizeof wait_limit);
  const int on = 1;
  ::setsockopt(get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Socket Socket::try_dial(int port) {
  Socket socket = open_socket();
  return connect_to(socket.get(), port) == 0 ? std::move(socket) : Socket();
}

Socket Socket::dial(int port) {
  Socket socket;
  if (!eventually([&] { return static_cast<bool>(socket = try_dial(port)); }))
    throw std::runtime_error("nothing came to listen on the port");
  return socket;
}

Socket Socket::listen(int port) {
  Socket socket = open_socket();
  const int on = 1;
  ::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  const sockaddr_in address = loopback(port);
  core::check(::bind(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "bind");
  core::check(::listen(socket.get(), 64), "listen");
  return socket;
}

Socket Socket::accept() const {
  return Socket(core::Descriptor(::accept4(get(), nullptr, nullptr, SOCK_CLOEXEC)));
}

void Socket::send(std::string_view bytes) const { ::send(get(), bytes.data(), bytes.size(), MSG_NOSIGNAL); }

std::string Socket::receive(std::size_t size) const {
  std::string bytes;
  std::array<char, 4096> piece{};
  while (bytes.size() < size) {
    const ssize_t got = ::recv(get(), piece.data(), std::min(piece.size(), size - bytes.size()), 0);
    if (got < 0 && errno == EAGAIN) throw std::runtime_error("the peer neither writes nor hangs up");
    if (got <= 0) break;
    bytes.append(piece.data(), got);
  }
  return bytes;
}

std::string Socket::receive_frame() const {
  const std::string header = receive(sizeof(ChunkHeader));
  return header + receive(size_of_frame(header) - header.size());
}

int Socket::port() const {
  sockaddr_in address{};
  socklen_t size = sizeof address;
  ::getsockname(get(), reinterpret_cast<sockaddr*>(&address), &size);
  return ntohs(address.sin_port);
}

std::size_t size_of_frame(std::string_view bytes) {
  ChunkHeader header;
  if (bytes.size() < sizeof header) throw std::runtime_error("no frame came");
  std::memcpy(&header, bytes.data(), sizeof header);
  return sizeof header + header.length;
}

wire::Greeting greeting_in(std::string_view bytes) {
  const std::string_view head = bytes.substr(0, size_of_frame(bytes)).substr(sizeof(ChunkHeader));
  return serde::from_thrift<wire::Greeting>(std::as_bytes(std::span(head)));
}

std::string frame_with(const wire::Greeting& greeting) {
  const std::string head = serde::to_thrift(greeting);
  const ChunkHeader header{.length = head.size()};
  return std::string(reinterpret_cast<const char*>(&header), sizeof header) + head;
}

Relay::Relay(Socket from_dialer, Socket to_acceptor, Edit edit)
    : sockets_{std::move(from_dialer), std::move(to_acceptor)},
      edit_(std::move(edit)),
      thread_([this] { copy(); }) {}

Relay::~Relay() { ::shutdown(sockets_[dialer].get(), SHUT_RDWR); }

std::string Relay::sent_by(From from) const {
  const std::lock_guard lock(mutex_);
  return sent_[from];
}

void Relay::copy() {
  std::array watches{pollfd{sockets_[dialer].get(), POLLIN}, pollfd{sockets_[acceptor].get(), POLLIN}};
  while (::poll(watches.data(), watches.size(), -1) > 0) {
    const From from = watches[dialer].revents != 0 ? dialer : acceptor;
    std::string bytes(64 << 10, '\0');
    const ssize_t size = ::recv(sockets_[from].get(), bytes.data(), bytes.size(), 0);
    if (size <= 0) break;
    bytes.resize(size);
    std::unique_lock lock(mutex_);
    const std::size_t offset = sent_[from].size();
    sent_[from] += bytes;
    lock.unlock();
    if (edit_) edit_(from, offset, bytes);
    sockets_[1 - from].send(bytes);
  }
  for (const Socket& socket : sockets_) ::shutdown(socket.get(), SHUT_RDWR);
}

Wiretap::Wiretap(Relay::Edit edit) : edit_(std::move(edit)) { wiretap = this; }
Wiretap::~Wiretap() { wiretap = nullptr; }

std::vector<Wiretap::Recording> Wiretap::recordings() const {
  const std::lock_guard lock(mutex_);
  std::vector<Recording> all;
  all.reserve(relays_.size());
  for (const Relay& relay : relays_)
    all.push_back({relay.sent_by(Relay::dialer), relay.sent_by(Relay::acceptor)});
  return all;
}

bool Wiretap::saw(std::string_view text) const {
  return std::ranges::any_of(recordings(), [&](const Recording& each) {
    return (each[0] + each[1]).find(text) != std::string::npos;
  });
}

int Wiretap::divert(int socket, int port) {
  Socket to_acceptor = Socket::try_dial(port);
  if (!to_acceptor) {
    errno = ECONNREFUSED;
    return -1;
  }
  const Socket listener = Socket::listen();
  connect_to(socket, listener.port());
  const std::lock_guard lock(mutex_);
  relays_.emplace_back(listener.accept(), std::move(to_acceptor), edit_);
  return 0;
}

Options Log::of(Options options, LogLevel level) {
  options.log_level = level;
  options.log = [this](LogLevel, std::string_view line) {
    const std::lock_guard lock(mutex_);
    text_.append(line).push_back('\n');
  };
  return options;
}

std::string Log::text() const {
  const std::lock_guard lock(mutex_);
  return text_;
}

bool Log::gets(const std::string& words) const {
  return eventually([&] { return text().find(words) != std::string::npos; });
}

void Noticeboard::set(const std::string& /*key*/, const std::string& value) {
  const std::lock_guard lock(mutex_);
  value_ = value;
}

std::optional<std::string> Noticeboard::get(const std::string& /*key*/) {
  const std::lock_guard lock(mutex_);
  return value_;
}

Options with_tls(Options options, bool tls) {
  options.tls = tls;
  return options;
}

void take_part(const Options& options) {
  Agent agent(options);
  agent.serve("echo", [](Value value) { return value; });
  agent.join();
  for (int rank = 0; rank < agent.world_size(); ++rank) EXPECT_EQ(agent.call<int>(rank, "echo", rank), rank);
  agent.shutdown(kWaitLimit);
}

std::future<void> start(const Options& options) { return std::async(std::launch::async, take_part, options); }

}  // namespace tensorcall::test

int wrapped_connect(int socket, const sockaddr* address, socklen_t size) {
  tensorcall::test::Wiretap* tap = tensorcall::test::wiretap;
  if (tap == nullptr || address->sa_family != AF_INET) return real_connect(socket, address, size);
  return tap->divert(socket, ntohs(reinterpret_cast<const sockaddr_in*>(address)->sin_port));
}
