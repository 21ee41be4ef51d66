// A member's part of who waits for whom, as plain data. cli/waits/ puts the parts of a group together.
#pragma once

#include "agents/group.h"

namespace tensorcall::agents {

// For an urgent task. In Python it may wait for a fraction of a second, for the GIL.
Value waits_of(const detail::Group& group, bool with_stacks);

}  // namespace tensorcall::agents
