#include <mutex>

#include <fmt/core.h>

#include <tensorcall/error.h>
#include <tensorcall/transport.h>

namespace tensorcall {
namespace {

[[noreturn, gnu::cold, gnu::noinline]] void refuse(std::uint64_t actual, std::uint64_t limit,
                                                   const char* unit, const char* name) {
  throw SerializationError(
      fmt::format("the message has {} {}, and the receiver's limits.{} is {}", actual, unit, name, limit));
}

void check_limit(std::uint64_t actual, std::uint64_t limit, const char* unit, const char* name) {
  if (actual > limit) refuse(actual, limit, unit, name);
}

}  // namespace

void LentMemory::take_back() noexcept {
  is_taken_back_ = true;
  const std::lock_guard after_writers(mutex_);
}

Buffer Intake::allocate_on_host(std::size_t size, Device device) {
  if (!device.is_cpu()) throw SerializationError("the receiver takes buffers in host memory only");
  return Buffer::allocate(size);
}

[[gnu::hot]] void Intake::check(std::uint64_t head_bytes, std::uint64_t buffer_count,
                                std::uint64_t total_bytes) const {
  check_limit(total_bytes, limits.max_message_bytes, "bytes", "max_message_bytes");
  check_limit(head_bytes, limits.max_metadata_bytes, "bytes of metadata", "max_metadata_bytes");
  check_limit(buffer_count, limits.max_tensors, "tensors", "max_tensors");
}

void Intake::add_parts(Frame& frame, std::span<const std::uint64_t> sizes) const {
  std::vector<Buffer> lent = place ? place(frame.head, sizes) : std::vector<Buffer>();
  frame.parts.reserve(sizes.size());
  for (std::size_t i = 0; i != sizes.size(); ++i) {
    const bool is_lent = !lent.empty() && lent[i].size() != 0;
    frame.parts.push_back({is_lent ? std::move(lent[i]) : allocate(sizes[i], Device::cpu())});
  }
}

}  // namespace tensorcall
