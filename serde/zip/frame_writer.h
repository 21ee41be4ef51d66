// Lays out an uncompressed zip archive in a frame. The data of large tensors is left out of it, and follows
// as buffers of its own. Every record starts at a multiple of Buffer::kAlignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <tensorcall/buffer.h>
#include <tensorcall/frame.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {

class ZipWriter {
 public:
  // Without checksums, every CRC is zero. `records` is an estimate.
  ZipWriter(bool checksums, std::size_t records);

  // For a tensor's record. Refers to the data, unless it is so short that a copy is cheaper.
  void add(std::string_view name, const Buffer& data);
  void add_copy(std::string_view name, ByteSpan data);

  // If all the tensors are apart, the archive is only metadata, and ends the head. So a message never has
  // more buffers than tensors.
  void finish(Frame& frame);

 private:
  std::uint64_t offset() const noexcept { return own_.size() + bytes_apart_; }
  void add_headers(std::string_view name, ByteSpan data);

  const bool checksums_;
  std::uint64_t count_ = 0;
  std::size_t tensors_ = 0;
  // The archive without the directory and the data that is apart.
  ByteVector own_;
  std::vector<Buffer> apart_;
  std::uint64_t bytes_apart_ = 0;
  ByteVector directory_;
};

}  // namespace tensorcall::serde
