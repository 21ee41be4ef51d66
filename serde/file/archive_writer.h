// Streams an uncompressed zip archive with checksums into a file.
//
// Everything passes through one small buffer and is summed there. So a view with gaps needs no compact copy,
// and the checksums hold even if another thread changes a tensor meanwhile.
#pragma once

#include <cstdint>
#include <string_view>

#include "serde/bytes/byte_io.h"
#include "serde/file/atomic_output.h"
#include "serde/file/records.h"

namespace tensorcall::serde::file {

class ArchiveWriter {
 public:
  explicit ArchiveWriter(Output& output);

  void add(std::string_view name, ByteSpan data);
  void add(std::string_view name, const Record& record);
  void finish();

 private:
  template <class Append>
  void add_record(std::string_view name, std::uint64_t size, Append append_data);
  void append(ByteSpan bytes);
  void append_zeros(std::size_t count);
  void append_used(const Record& record);
  // Brings `crc_` up to date.
  void sum();
  void flush();

  Output& output_;
  const Buffer buffer_;
  // Where the buffer belongs in the file, how much of it is filled, and how much of that is in `crc_`.
  std::uint64_t offset_ = 0;
  std::size_t filled_ = 0;
  std::size_t summed_ = 0;
  std::uint32_t crc_ = 0;
  std::uint64_t count_ = 0;
  ByteVector directory_;
};

}  // namespace tensorcall::serde::file
