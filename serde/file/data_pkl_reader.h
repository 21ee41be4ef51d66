// Reads a file's data.pkl. It knows a fixed list of names, builds Values for them itself, and runs nothing.
#pragma once

#include <cstdint>

#include "serde/file/archive_reader.h"
#include "serde/file/file.h"

namespace tensorcall::serde::file {

// A few bytes of references can stand for any amount of data. A pickle may repeat this many values, and this
// many bytes of strings, beyond a small multiple of its own size.
inline constexpr std::uint64_t kMostRepeated = std::uint64_t{1} << 30;
inline constexpr std::uint64_t kFreeRepeats = 16;

// Throws SerializationError, or UsageError or TypeError for something that is wrongly described.
Loaded read_data_pkl(ArchiveReader& archive);

}  // namespace tensorcall::serde::file
