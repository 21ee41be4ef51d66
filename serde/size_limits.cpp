#include "serde/size_limits.h"

#include <tensorcall/detail/system_limits.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {

void require_room_to_gather(const GatheredSize& size, const SizeLimits* size_limits) {
  if (size.view_bytes <= kUncheckedBytes) return;
  if (size_limits != nullptr) {
    size_limits->require(size.head_bytes, size.buffer_count,
                         saturating_add(size.head_bytes, saturating_add(size.dense_bytes, size.view_bytes)));
  }
  // Under a control group's limit the allocation would succeed, and the copy would end the process.
  const std::uint64_t memory = detail::memory_limit();
  if (size.copied_bytes > memory) {
    refuse(
        "its views take {} bytes once they are copied, and this process may have {}: send what they are "
        "views of",
        size.copied_bytes, memory);
  }
}

}  // namespace tensorcall::serde
