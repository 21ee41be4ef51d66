// Requests that have come without their buffers, which the agent's relay fetches. Until it has them, such a
// request counts as still on its way, so it keeps its place in its sender's order as a slow large one does.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string_view>

#include <tensorcall/frame.h>

#include "core/os/clock.h"
#include "rpc/message/failure.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

class Link;

// Begins the names of the functions that move relayed buffers.
inline constexpr std::string_view kRelayPrefix = "tensorcall:internal/relay/";

// What the relay is told of one. It must `complete` or `refuse` it, unless it is no longer awaited.
struct RelayedRequest {
  std::shared_ptr<Link> link;
  std::uint64_t id = 0;
  core::Time deadline;
  std::uint64_t head_bytes = 0;
  // The one buffer that came in the place of the others. It begins with their total size, in 64 bits.
  Buffer manifest;
};

using FetchRelayed = std::function<void(RelayedRequest)>;

class RelayedRequests {
 public:
  explicit RelayedRequests(Link& link) noexcept : link_(link) {}

  // Any thread may call these.

  bool is_awaited(std::uint64_t id) noexcept;
  void complete(std::uint64_t id, Frame::Parts parts) noexcept;
  void refuse(std::uint64_t id, const Failure& failure) noexcept;

  // These need the link's lock.

  [[gnu::cold, gnu::noinline]] void on_request(const serde::Preamble& preamble, Frame& frame);
  // Returns whether it was awaited.
  bool drop(std::uint64_t id);
  void on_close() noexcept { waiting_.clear(); }

 private:
  struct Waiting {
    serde::Preamble preamble;
    // Only its head.
    Frame frame;
    std::uint64_t charge;
    core::Time deadline;
  };

  Link& link_;
  std::map<std::uint64_t, Waiting> waiting_;
};

}  // namespace tensorcall::rpc
