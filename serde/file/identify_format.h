// Says what a file is that is not a checkpoint, and what to do with it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde::file {

// How much of a file's start these look at.
inline constexpr std::uint64_t kIdentifyingBytes = 1024;

bool starts_as_zip(ByteSpan start) noexcept;
std::string describe_file(ByteSpan start, std::uint64_t size);
// For a zip archive without data.pkl.
std::string describe_archive(std::span<const std::string_view> paths);

}  // namespace tensorcall::serde::file
