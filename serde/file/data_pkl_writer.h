// Writes a file's data.pkl, with only the opcodes and names that torch.load(weights_only=True) takes.
#pragma once

#include <tensorcall/value.h>

#include "serde/bytes/byte_io.h"
#include "serde/file/records.h"

namespace tensorcall::serde::file {

struct DataPkl {
  ByteVector pickle;
  // The record .tensorcall/types, which says what was written as its nearest equivalent. Empty if nothing
  // was.
  ByteVector types;
  // These refer to the value's memory.
  Records records;
};

// Throws a SerializationError that says where in the value the trouble is.
DataPkl write_data_pkl(const Value& value);

}  // namespace tensorcall::serde::file
