// Lays out an uncompressed zip archive as parts of a frame: headers, and between them the records' own
// memory. Large tensors are left out of that, and follow it as buffers of their own. Every record starts at a
// multiple of Buffer::kAlignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include <tensorcall/buffer.h>
#include <tensorcall/frame.h>

#include "serde/byte_io.h"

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
  // A record's data, and the place in `own_` where it belongs.
  struct Insertion {
    std::size_t at;
    Buffer data;
  };

  std::uint64_t offset() const noexcept { return own_.size() + inserted_bytes_; }
  void add_headers(std::string_view name, ByteSpan data);
  void add_as_parts(Frame& frame);

  const bool checksums_;
  std::uint64_t count_ = 0;
  std::size_t tensors_ = 0;
  // The archive without the insertions and the directory.
  ByteVector own_;
  std::vector<Insertion> insertions_;
  std::vector<Buffer> apart_;
  // Of both.
  std::uint64_t inserted_bytes_ = 0;
  ByteVector directory_;
};

}  // namespace tensorcall::serde
