// The references that go with one message. They are named in its extension, so that a receiver counts them
// even if it never decodes the body. Any thread may call this, even under a link's lock.
#pragma once

#include <tensorcall/frame.h>

#include "rpc/references/references.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

struct MessageReferences final : detail::Counted {
  // Writes the extension of an encoded frame. `result` is null unless the callee is to keep the result of
  // `function`. Throws UsageError.
  void encode(const References& references, const Value* result, std::string_view function,
              serde::Preamble& preamble, Frame& frame) const;
  // Reads the extension of a received frame. `acknowledge` makes the acknowledgement, if the sender waits for
  // one. Throws SerializationError.
  static detail::Ref<MessageReferences> decode(References& references, const serde::Preamble& preamble,
                                               const Frame& frame, const Limits& limits,
                                               const std::function<Acknowledgement()>& acknowledge);

  // Those that the sender holds until it has the acknowledgement. The body refers to them by index.
  std::vector<Value> listed;
  // The reference through which a call is made, or None. A caller that waits for an answer holds it anyway.
  Value subject;
  // As in serde::Extension.
  bool is_for_method = false;
  std::uint64_t chain = 0;

  // On the callee.
  std::unique_ptr<References::Maker> maker;
  // The subject or the result belongs to an earlier incarnation of this rank.
  bool is_misdirected = false;
};

}  // namespace tensorcall::rpc
