// Thrift's protocols over one frame, with limits that hold before anything is allocated. Not thread-safe.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include <thrift/protocol/TProtocol.h>
#include <thrift/transport/TBufferTransports.h>

namespace tensorcall::gateway {

using Protocol = std::shared_ptr<apache::thrift::protocol::TProtocol>;
using MemoryBuffer = apache::thrift::transport::TMemoryBuffer;

// A message's first byte names its protocol.
enum class Dialect : std::uint8_t { binary = 0x80, compact = 0x82 };

inline bool is_dialect(std::uint8_t first) noexcept {
  return Dialect{first} == Dialect::binary || Dialect{first} == Dialect::compact;
}

// With none of Thrift's limits on the size of messages, which count a connection's whole traffic.
std::shared_ptr<apache::thrift::TConfiguration> unlimited_messages();

// `message` starts with a dialect, and must outlive the result.
Protocol reader_of(std::span<std::uint8_t> message);
Protocol writer_to(const std::shared_ptr<MemoryBuffer>& buffer, Dialect dialect);

}  // namespace tensorcall::gateway
