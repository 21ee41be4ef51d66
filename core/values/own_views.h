// Values that outlive the memory that they borrow.
#pragma once

#include <tensorcall/value.h>

namespace tensorcall::core {

bool has_views(const Value& value);
// The value with a copy in the place of each view. Throws UsageError for a view on a GPU.
Value without_views(const Value& value);

}  // namespace tensorcall::core
