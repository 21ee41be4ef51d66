// Whether a peer will take a frame. One that it would not take must not be sent: that ends the connection.
#pragma once

#include <algorithm>
#include <cstdint>

#include <tensorcall/transport.h>

#include "core/device/device_parts.h"

namespace tensorcall::transport {

// The most that describing device buffers adds to a frame's head.
inline constexpr std::uint64_t kBytesPerDeviceFrame = 448;
inline constexpr std::uint64_t kBytesPerDeviceBuffer = 40;

// Throws SerializationError if the frame is past the peer's limits.
inline void check_outgoing(const Frame& frame, const Intake& peer) {
  if (frame.parts.empty()) return peer.check(frame.head.size(), 0, frame.head.size());
  const std::uint64_t on_device = std::count_if(frame.parts.begin(), frame.parts.end(), core::is_on_device);
  const std::uint64_t added = on_device == 0 ? 0 : kBytesPerDeviceFrame + on_device * kBytesPerDeviceBuffer;
  peer.check(frame.head.size() + added, frame.buffer_count(), frame.size() + added);
}

}  // namespace tensorcall::transport
