// Values that outlive the memory that they borrow, or that its owner may change.
#pragma once

#include <tensorcall/value.h>

namespace tensorcall::core {

bool has_views(const Value& value);
// The value with a copy in the place of each view. Throws UsageError for a view on a GPU.
Value without_views(const Value& value);

// False for what its sender has promised to leave alone, given or shared.
inline bool may_change(const Buffer& buffer) noexcept {
  const detail::Storage* storage = buffer.storage();
  return storage != nullptr && buffer.size() != 0 && buffer.device().is_cpu() && !storage->is_stable() &&
         !storage->offered() && !buffer.is_shared();
}

}  // namespace tensorcall::core
