// TCP sockets on 127.0.0.1.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstdint>
#include <string_view>

#include "cli/system.h"

namespace tensorcall::bench {

inline cli::Descriptor tcp_socket() {
  return cli::Descriptor(cli::check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
}

inline sockaddr_in loopback(int port) {
  return {.sin_family = AF_INET,
          .sin_port = htons(static_cast<std::uint16_t>(port)),
          .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// As tensorcall sets up its own.
inline void tune(int socket) {
  const int on = 1;
  constexpr std::string_view kUnpaced = "reno";
  cli::check(::setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "setsockopt");
  cli::check(::setsockopt(socket, IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size()),
             "setsockopt");
}

// Returns the port that the kernel chose.
inline int bind_to_loopback(const cli::Descriptor& socket) {
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  cli::check(::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size), "bind");
  cli::check(::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  return ntohs(address.sin_port);
}

}  // namespace tensorcall::bench
