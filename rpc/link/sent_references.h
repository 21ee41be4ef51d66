// The references that cross a link. Their sender holds them until the receiver has told their owners. Calls
// need the link's lock.
#pragma once

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "rpc/references/message_references.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

class Link;

class SentReferences {
 public:
  explicit SentReferences(Link& link) noexcept : link_(link) {}

  bool empty() const noexcept { return held_.empty(); }
  // Until a message of the kind `acknowledgement` comes with that id.
  void hold(serde::Kind acknowledgement, std::uint64_t id, const MessageReferences& refs) {
    if (!refs.listed.empty()) held_[{acknowledgement, id}] = refs.listed;
  }
  void drop(serde::Kind acknowledgement, std::uint64_t id) noexcept { held_.erase({acknowledgement, id}); }
  // The connection has ended, and the messages may have arrived.
  void on_close();

  // The other end: reads those of a received message, and acknowledges them when that is due.
  detail::Ref<MessageReferences> receive(serde::Kind acknowledgement, const serde::Preamble& preamble,
                                         const Frame& frame);

 private:
  Link& link_;
  std::map<std::pair<serde::Kind, std::uint64_t>, std::vector<Value>> held_;
};

}  // namespace tensorcall::rpc
