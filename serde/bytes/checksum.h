// The CRC-32 that zip uses.
#pragma once

#include <cstdint>

#include <libdeflate.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {

// Pass the CRC of what came before to continue it.
inline std::uint32_t crc32(ByteSpan bytes, std::uint32_t before = 0) noexcept {
  // libdeflate starts over when it is given a null pointer, which an empty span may hold.
  return bytes.empty() ? before : libdeflate_crc32(before, bytes.data(), bytes.size());
}

}  // namespace tensorcall::serde
