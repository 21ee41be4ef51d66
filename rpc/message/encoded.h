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
};

}  // namespace tensorcall::rpc
