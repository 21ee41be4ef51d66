// The calls that relays make of each other. docs/wire-format.md describes them.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "rpc/engine.h"

namespace tensorcall::agents::relay {

// (origin, number, the follower's number, first chunk). It is answered when no more chunks will come.
inline constexpr std::string_view kFollow = "tensorcall:internal/relay/follow";
// (origin, number, index, bytes). The answer says whether more are wanted.
inline constexpr std::string_view kChunk = "tensorcall:internal/relay/chunk";
// (the root's number, own number). It tells the root that a target has all.
inline constexpr std::string_view kDone = "tensorcall:internal/relay/done";
inline constexpr std::string_view kPing = "tensorcall:internal/relay/ping";

// For how long one member of a route waits for a sign of another before it goes on without it.
inline constexpr Duration kSilenceTimeout = std::chrono::seconds(2);

// Names one copy of a value: that of the root, or that for one call.
struct CopyId {
  bool operator<(const CopyId& other) const noexcept {
    return std::pair(origin, number) < std::pair(other.origin, other.number);
  }

  // The root's incarnation.
  std::uint64_t origin = 0;
  std::uint64_t number = 0;
};

// It never blocks.
template <class... Args>
detail::Ref<rpc::Call> call(const std::shared_ptr<rpc::Link>& link, std::string_view function,
                            Duration timeout, Args&&... args) {
  const std::array<Value, sizeof...(Args)> values{detail::to_value(std::forward<Args>(args))...};
  const auto started = link->engine().call({link}, detail::CallStyle::async, function,
                                           std::span<const Value>(values), {.timeout = timeout});
  return detail::Ref<rpc::Call>::to(static_cast<rpc::Call&>(*started));
}

}  // namespace tensorcall::agents::relay
