// A regular file that is open for reading.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>

#include <tensorcall/buffer.h>

#include "core/os/system.h"

namespace tensorcall::serde::file {

// As Buffer::allocate, but in huge pages if it is large: page faults are most of what reading costs.
Buffer allocate(std::size_t size);

class Input {
 public:
  explicit Input(const std::filesystem::path& path);

  std::uint64_t size() const noexcept { return size_; }

  // These throw SerializationError unless the file has all of those bytes.
  void read(std::uint64_t offset, std::span<std::byte> out) const;
  Buffer read(std::uint64_t offset, std::uint64_t size) const;

  // The whole file, read on demand. Writes stay in this process.
  Buffer map() const;

 private:
  core::Descriptor file_;
  std::uint64_t size_ = 0;
};

}  // namespace tensorcall::serde::file
