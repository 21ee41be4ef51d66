// Lets an encoder ask whether its message would be taken before it spends much memory on it. A broadcast
// view, or a value that occurs many times, makes a message far larger than what it is made from.
#pragma once

#include <cstdint>

#include <tensorcall/frame.h>

namespace tensorcall::serde {

// An encoder builds this much without asking. The link checks every finished message in any case.
inline constexpr std::uint64_t kUncheckedBytes = std::uint64_t{16} << 20;

class SizeLimits {
 public:
  // The message will have at least so much. Throws SerializationError if that is too much.
  virtual void require(std::uint64_t head_bytes, std::uint64_t buffer_count,
                       std::uint64_t total_bytes) const = 0;

 protected:
  ~SizeLimits() = default;
};

// What a message will take once its views with gaps are compact.
struct GatheredSize {
  std::uint64_t head_bytes = 0;
  std::uint64_t buffer_count = 0;
  // Of the buffers that stay where they are, and of those views.
  std::uint64_t dense_bytes = 0;
  std::uint64_t view_bytes = 0;
  // The part of that which the encoder itself copies.
  std::uint64_t copied_bytes = 0;
};

// Before any of the views is copied. The size limits may be null. Throws SerializationError.
void require_room_to_gather(const GatheredSize& size, const SizeLimits* size_limits);

}  // namespace tensorcall::serde
