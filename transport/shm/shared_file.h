// Anonymous shared memory. It has no name, so nothing is left behind however its users end.
#pragma once

#include <cstddef>

#include "core/system.h"

namespace tensorcall::transport {

// A memfd whose size is sealed. Throws Error rather than return one whose use could raise a signal.
core::Descriptor create_shared_file(const char* label, std::size_t size);

// Maps all of a peer's file. Throws unless it is sealed: touching pages beyond a file that was shrunk
// would raise SIGBUS.
core::Mapping map_shared_file(const core::Descriptor& file);

}  // namespace tensorcall::transport
