// A call's arguments or a result, ready to be sent.
#pragma once

#include <vector>

#include <tensorcall/frame.h>
#include <tensorcall/value.h>

#include "serde/preamble.h"

namespace tensorcall::rpc {

struct Encoded {
  serde::Preamble preamble;
  Frame frame;
  std::vector<Value> references;
  // How much larger the frame will be once a relay has brought its buffers.
  std::uint64_t relayed_bytes = 0;
};

}  // namespace tensorcall::rpc
