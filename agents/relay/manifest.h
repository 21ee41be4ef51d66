// What a relayed request has in the place of its buffers: their sizes, and where to get them.
#pragma once

#include <cstdint>
#include <vector>

#include <tensorcall/buffer.h>

#include "agents/relay/protocol.h"

namespace tensorcall::agents::relay {

struct Manifest {
  struct Source {
    std::int64_t rank = 0;
    std::uint64_t number = 0;
  };

  // Throws SerializationError.
  static Manifest decode(const Buffer& buffer);
  Buffer encode() const;

  // Of all the buffers.
  std::uint64_t bytes = 0;
  std::uint64_t chunk_bytes = 0;
  // The copy that this request gets, and the number of the root's.
  CopyId id;
  std::uint64_t root_number = 0;
  std::uint32_t followers = 0;
  // Best first. The root comes after them.
  std::vector<Source> sources;
  std::vector<std::uint64_t> sizes;
};

}  // namespace tensorcall::agents::relay
