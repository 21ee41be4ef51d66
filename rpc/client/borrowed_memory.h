// Lets a caller go on while its request has not left, by copying the memory that the request refers to.
#pragma once

#include "rpc/client/call.h"

namespace tensorcall::rpc {

// Whether the request refers to memory that only its caller keeps alive or unchanged.
bool borrows_memory(const Call& call) noexcept;
// Copies what it still borrows. It takes the link's lock.
void end_borrow(Call& call) noexcept;
// Under that lock: copies what is unsent and `may_change`.
void capture_unsent(Call& call);

}  // namespace tensorcall::rpc
