#include "serde/preamble.h"

#include "core/device/device_parts.h"
#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {

[[gnu::hot]] Preamble read_preamble(const Frame& frame) {
  Cursor head(frame.head);
  const auto preamble = head.read<Preamble>();
  if (preamble.version != kWireVersion) {
    refuse("the message has wire version {}, but this build speaks {}", preamble.version, kWireVersion);
  }
  if (preamble.kind > Kind::status)
    refuse("the message has the unknown kind {}", static_cast<int>(preamble.kind));
  if (preamble.mode > Mode::pickle)
    refuse("the message has the unknown mode {}", static_cast<int>(preamble.mode));
  if ((preamble.flags & ~Preamble::kAllFlags) != 0)
    refuse("the message has unknown flags: {:#x}", preamble.flags);
  if (core::has_device_parts(frame) && (preamble.kind > Kind::reply || preamble.mode != Mode::pickle))
    refuse("the message has buffers on a GPU, which only a pickle of arguments or of a result can have");
  head.need(preamble.extension_bytes);
  const std::uint64_t body_bytes = frame.size() - sizeof preamble - preamble.extension_bytes;
  if (preamble.body_bytes != body_bytes) {
    refuse("the message announces a body of {} bytes, but has {}", preamble.body_bytes, body_bytes);
  }
  return preamble;
}

}  // namespace tensorcall::serde
