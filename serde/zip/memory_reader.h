// Finds the records of an uncompressed zip archive in memory. The sender may still be able to write that
// memory, so the directory and each header are copied before they are looked at.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include <tensorcall/buffer.h>
#include <tensorcall/limits.h>

#include "serde/bytes/byte_io.h"

namespace tensorcall::serde {

// Throws SerializationError.
class ZipReader {
 public:
  struct Record {
    // Without the archive's one top folder.
    std::string_view name;
    // Where it has arrived, and may change.
    ByteSpan data;
    std::uint32_t crc;
    // Null if it lies in the archive.
    const Buffer* apart;
  };

  static constexpr std::string_view kTensorFolder = "data/";

  // The archive and the parts must outlive this. It may hold `extra_records` beyond the limit on tensors.
  // Unless `apart` is empty, it has the data of all the large tensors, which the archive lacks.
  ZipReader(ByteSpan archive, const Limits& limits, std::size_t extra_records,
            std::span<const Frame::Part> apart = {});

  std::span<const Record> records() const noexcept { return records_; }
  // Returns null if there is none. Fastest when records are asked for in the archive's order.
  const Record* find(std::string_view name);

  void verify_checksums() const;

 private:
  Buffer directory_;
  std::vector<Record> records_;
  std::size_t expected_ = 0;
  // Filled when first needed.
  std::vector<const Record*> by_name_;
};

}  // namespace tensorcall::serde
