#include "rpc/message/capture.h"

#include <algorithm>

#include <tensorcall/detail/value_access.h>

#include "core/memory/copy_list.h"
#include "transport/parts.h"

namespace tensorcall::rpc {
namespace {

using detail::Storage;
using detail::ValueAccess;
using Storages = detail::SmallVector<const Storage*, 8>;

// Less is quicker to copy than to find unreachable.
constexpr std::size_t kWorthSparing = 4096;

// Finds the storage whose two handles are that of the value and that of the frame. The encoder has bounded
// the depth.
void find_unreachable(const Value& value, Storages& found) {
  using enum Value::Kind;
  const Storage* storage = nullptr;
  if (value.kind() == bytes || value.kind() == bytearray) {
    storage = ValueAccess::buffer(value).storage();
  } else if (value.kind() == tensor) {
    const Buffer& buffer = ValueAccess::tensor(value).buffer;
    if (buffer.storage() != nullptr && ValueAccess::unique(value)) storage = buffer.storage();
  } else if (value.kind() >= list && value.kind() < dict && ValueAccess::unique(value)) {
    for (const Value& item : value.items()) find_unreachable(item, found);
  } else if (value.kind() >= dict && ValueAccess::unique(value)) {
    for (const auto& [key, item] : value.entries()) find_unreachable(item, found);
  }
  if (storage != nullptr && storage->use_count() == 2 && storage->can_be_given()) found.push_back(storage);
}

}  // namespace

void Capturer::capture_for(const Connection::Allocator& allocator, Frame& frame,
                           std::span<const Value> values) {
  if (frame.parts.size() == 1 && frame.size() < kWorthSparing) {
    if (Buffer& only = frame.parts[0].buffer; may_change(only)) {
      only = Buffer::copy_of(only.bytes());
      only.storage()->mark_stable();
    }
    return;
  }
  capture(frame, values, [&](std::size_t size) {
    Buffer copy = allocator ? allocator(size) : Buffer();
    if (copy.storage() == nullptr) copy = pool_.allocate(size);
    copy.storage()->offer();
    return copy;
  });
}

void Capturer::capture_for_reuse(Frame& frame, std::span<const Value> values) {
  capture(frame, values, [&](std::size_t size) { return pool_.allocate(size); });
  for (const Frame::Part& part : frame.parts) {
    if (may_change(part.buffer)) part.buffer.storage()->mark_stable();
  }
}

// Parts that arrive as one buffer are copied into one.
template <class Allocate>
void Capturer::capture(Frame& frame, std::span<const Value> values, Allocate allocate) {
  Storages unreachable;
  for (const Value& value : values) find_unreachable(value, unreachable);
  std::sort(unreachable.begin(), unreachable.end());
  const auto is_reachable = [&](const Frame::Part& part) {
    const Storage* storage = part.buffer.storage();
    return may_change(part.buffer) && !(storage->unique() && storage->can_be_given()) &&
           !std::binary_search(unreachable.begin(), unreachable.end(), storage);
  };
  if (std::none_of(frame.parts.begin(), frame.parts.end(), is_reachable)) return;

  Frame::Parts captured;
  captured.reserve(frame.buffer_count());
  core::CopyList copies;
  transport::for_each_buffer(frame, [&](std::span<const Frame::Part> parts, std::size_t size) {
    if (std::ranges::none_of(parts, is_reachable)) {
      for (const Frame::Part& part : parts) captured.push_back(part);
      return;
    }
    std::byte* to = captured.emplace_back(Frame::Part{allocate(size)}).buffer.data();
    for (const Frame::Part& part : parts) to = copies.add(part.buffer.bytes(), to);
  });
  copies.run(core::CopyList::kAll, copier_);
  frame.parts = std::move(captured);
}

}  // namespace tensorcall::rpc
