// The values that interop.py builds too, under the same names.
#pragma once

#include "tests/serde/support.h"

namespace tensorcall::serde::test {

// One of each kind that is not a tensor, and one on each side of each change of opcode.
Arguments plain_data();

// An OrderedDict with metadata: row-major, transposed, tied, 0-dim, empty and untyped tensors.
Value state_dict();

}  // namespace tensorcall::serde::test
