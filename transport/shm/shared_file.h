// Anonymous shared memory. It has no name, so nothing is left behind however its users end.
#pragma once

#include <cstddef>
#include <span>

#include "core/os/system.h"

namespace tensorcall::transport {

// A memfd's pages are charged as they are first touched. Only with strict accounting can that be refused,
// which raises SIGBUS. Elsewhere, reserving them would only fill pages that may never be used.
bool must_reserve_pages() noexcept;

// A memfd whose size is sealed. Throws Error rather than return one whose use could raise a signal. The
// caller sees to that for the first `unreserved` bytes.
core::Descriptor create_shared_file(const char* label, std::size_t size, std::size_t unreserved = 0);

// The size of a peer's file. Throws unless it is sealed: touching pages beyond a file that was shrunk would
// raise SIGBUS.
std::size_t checked_size_of(const core::Descriptor& file);

// `pages` lie in `view`, a copy-on-write mapping of a file. This has the kernel copy them, and frees the
// file's, by way of `shared`, another mapping of it.
void move_out_of_file(std::span<std::byte> pages, const core::Mapping& view,
                      const core::Mapping& shared) noexcept;

}  // namespace tensorcall::transport
