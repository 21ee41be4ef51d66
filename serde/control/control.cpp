#include "serde/control/control.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>

#include <thrift/TBase.h>
#include <thrift/TConfiguration.h>
#include <thrift/protocol/TCompactProtocol.h>
#include <thrift/transport/TBufferTransports.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {
namespace {

using apache::thrift::TConfiguration;
using apache::thrift::transport::TMemoryBuffer;
using Protocol = apache::thrift::protocol::TCompactProtocolT<TMemoryBuffer>;

constexpr int kMaxStructDepth = 32;

}  // namespace

std::string write_thrift(const apache::thrift::TBase& message) {
  const auto buffer = std::make_shared<TMemoryBuffer>();
  Protocol protocol(buffer);
  message.write(&protocol);
  return buffer->getBufferAsString();
}

void read_thrift(ByteSpan bytes, std::uint64_t longest_list, apache::thrift::TBase& message) {
  // Thrift takes a limit of zero to mean none.
  if (bytes.empty() || bytes.size() > std::numeric_limits<std::int32_t>::max()) {
    refuse("a control message cannot have {} bytes", bytes.size());
  }
  const auto size = static_cast<std::int32_t>(bytes.size());
  // Parsed from a private copy, since the sender may share the input's memory.
  auto* data = reinterpret_cast<std::uint8_t*>(const_cast<std::byte*>(bytes.data()));
  const auto buffer = std::make_shared<TMemoryBuffer>(
      data, size, TMemoryBuffer::COPY, std::make_shared<TConfiguration>(size, size, kMaxStructDepth));
  // The message's size alone does not bound what Thrift allocates: it needs the limits on strings and lists.
  Protocol protocol(buffer, size, static_cast<std::int32_t>(std::min<std::uint64_t>(size, longest_list)));
  try {
    message.read(&protocol);
  } catch (const apache::thrift::TException& error) {
    refuse("a control message is malformed: {}", error.what());
  }
}

}  // namespace tensorcall::serde
