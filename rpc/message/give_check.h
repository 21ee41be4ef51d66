// `give` checks that a tensor has one handle, but the sender may have made more before it sends it.
#pragma once

#include <span>

#include <tensorcall/frame.h>
#include <tensorcall/value.h>

namespace tensorcall::rpc {

// Withdraws the offer of every tensor that the sender can still reach, so that it is copied. `frame` is the
// encoded `values`.
void keep_shared_gifts(std::span<const Value> values, const Frame& frame) noexcept;

}  // namespace tensorcall::rpc
