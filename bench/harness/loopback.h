// TCP sockets on 127.0.0.1.
#pragma once

#include <netinet/in.h>
#include <sys/socket.h>

#include <cstdint>

#include "cli/run/system.h"

namespace tensorcall::bench {

inline cli::Descriptor tcp_socket() {
  return cli::Descriptor(cli::check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "socket"));
}

inline sockaddr_in loopback(int port) {
  return {.sin_family = AF_INET,
          .sin_port = htons(static_cast<std::uint16_t>(port)),
          .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

// Returns the port that the kernel chose.
inline int bind_to_loopback(const cli::Descriptor& socket) {
  sockaddr_in address = loopback(0);
  socklen_t size = sizeof address;
  cli::check(::bind(socket.get(), reinterpret_cast<sockaddr*>(&address), size), "bind");
  cli::check(::getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address), &size), "getsockname");
  return ntohs(address.sin_port);
}

// While `socket` lives, rank 0 can listen on the port, and the kernel gives it to no other rank's listener.
inline int reserve_port(const cli::Descriptor& socket) {
  const int port = bind_to_loopback(socket);
  const int on = 1;
  cli::check(::setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), "setsockopt");
  return port;
}

}  // namespace tensorcall::bench
