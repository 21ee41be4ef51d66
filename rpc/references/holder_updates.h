// What a holder tells an owner about its references.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <tensorcall/reference.h>

#include "rpc/message/failure.h"

namespace tensorcall::rpc {

using detail::ReferenceId;

// The function that every agent serves to take them.
inline constexpr std::string_view kClaim = "tensorcall:internal/claim";

struct Claim {
  bool is_held = false;
  // From the creator, if the call that was to make the value has failed.
  std::shared_ptr<const Failure> failure;
};

// Each is a state and not a step, so that a batch may be repeated, and a later one may stand for an earlier
// one.
struct Claims {
  static constexpr std::size_t kMost = 4096;

  // Throws SerializationError.
  static Claims decode(const Bytes& bytes);
  Bytes encode() const;

  std::uint64_t holder = 0;
  std::uint64_t owner = 0;
  // Rises with each batch of that holder.
  std::uint64_t sequence = 0;
  std::map<ReferenceId, Claim> by_id;
};

// What the group knows of an incarnation.
enum class Presence : std::uint8_t {
  present,
  // It has left, exited or been evicted.
  absent,
  // It has been replaced, or news of it has yet to come.
  unknown,
};

}  // namespace tensorcall::rpc
