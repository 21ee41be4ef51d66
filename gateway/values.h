// The gateway's values and errors, and how they become the library's. Keeps no state.
#pragma once

#include <cstdint>
#include <string>

#include <tensorcall/value.h>

#include "gateway/gateway_types.h"

namespace tensorcall::gateway {

namespace idl = ::tensorcall_gateway;
using ErrorKind = idl::ErrorKind;

// In one message. A decoded one takes some 300 bytes, however few it had on the wire.
inline constexpr std::uint32_t kMostValues = 1 << 18;
// Containers within containers. Clients have Thrift's limit of 64, which counts more than these.
inline constexpr int kDeepestValue = 32;

idl::GatewayError gateway_error(ErrorKind::type kind, std::string message, bool may_have_run = false);

// Both throw GatewayError. Tensors and bytes in the result are views of the argument.
Value from_idl(const idl::Value& value);
void to_idl(const Value& value, std::uint64_t most_bytes, idl::Value& out);

}  // namespace tensorcall::gateway
