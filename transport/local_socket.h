// Unix sockets that carry packets and descriptors between one user's processes. Their names are abstract: in
// no file system, reachable only from the same machine and network namespace, and gone with their socket. All
// are non-blocking. What fails throws Error.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include <tensorcall/error.h>

#include "core/os/system.h"

namespace tensorcall::transport {

struct BoundSocket {
  core::Descriptor socket;
  // Random.
  std::string name;
};

// What `connect_local` throws if no socket has that name.
class NobodyListensLocally : public Error {
 public:
  NobodyListensLocally()
      : Error("the peer is on another machine or in another network namespace, or has exited") {}
};

BoundSocket bind_local();
core::Descriptor connect_local(const std::string& name);
// Abstract sockets have no permissions, so each end must ask. `connect_local` does.
bool is_same_user(const core::Descriptor& socket);

// Returns false, with errno set, if the packet was not sent. `file` may be empty.
bool send_packet(const core::Descriptor& socket, std::span<const std::byte> packet,
                 const core::Descriptor& file) noexcept;

enum class Received : std::uint8_t {
  packet,
  // A packet whose descriptor was lost, because this process has no room for it.
  packet_without_file,
  nothing,
  end,
};
inline constexpr const char* kOutOfDescriptors = "the process is out of descriptors (see ulimit -n)";

// The packet must fill `packet` exactly. Sets `file` if one came with it.
Received receive_packet(const core::Descriptor& socket, std::span<std::byte> packet, core::Descriptor& file);

}  // namespace tensorcall::transport
