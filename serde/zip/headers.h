// Writes the headers of an uncompressed zip archive, for messages and for files.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include <tensorcall/buffer.h>

#include "serde/bytes/byte_io.h"
#include "serde/zip/format.h"

namespace tensorcall::serde::zip {

inline std::uint32_t clamp32(std::uint64_t number) noexcept {
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(number, kSee64));
}

struct RecordHeaders {
  // Pads the header so that the data starts at a multiple of Buffer::kAlignment.
  void put_local(ByteVector& out) const {
    const std::size_t extra = (large() ? sizeof(ExtraField) + wide_sizes() : 0) + sizeof(ExtraField);
    const std::uint16_t padding = -(offset + sizeof(LocalHeader) + name.size() + extra) % Buffer::kAlignment;
    put(out, LocalHeader{.record = fields(extra + padding)});
    put_bytes(out, bytes_of(name));
    if (large()) put(out, ExtraField{kZip64Tag, wide_sizes()}, size, size);
    put(out, ExtraField{kPaddingTag, padding});
    std::memset(extend(out, padding), 0, padding);
  }

  void put_entry(ByteVector& directory) const {
    const std::uint16_t wide = wide_sizes() + (far() ? sizeof offset : 0);
    put(directory, DirectoryEntry{.record = fields(wide == 0 ? 0 : sizeof(ExtraField) + wide),
                                  .header_offset = clamp32(offset)});
    put_bytes(directory, bytes_of(name));
    if (wide != 0) put(directory, ExtraField{kZip64Tag, wide});
    if (large()) put(directory, size, size);
    if (far()) put(directory, offset);
  }

  bool large() const noexcept { return size >= kSee64; }
  bool far() const noexcept { return offset >= kSee64; }
  std::uint16_t wide_sizes() const noexcept { return large() ? 2 * sizeof size : 0; }
  RecordFields fields(std::size_t extra_size) const noexcept {
    return {.version_needed = large() || far() ? kZip64Version : kPlainVersion,
            .crc = crc,
            .stored_size = clamp32(size),
            .size = clamp32(size),
            .name_size = static_cast<std::uint16_t>(name.size()),
            .extra_size = static_cast<std::uint16_t>(extra_size)};
  }

  std::string_view name;
  std::uint64_t size;
  // Of the local header.
  std::uint64_t offset;
  std::uint32_t crc = 0;
};

// Completes a directory of `count` entries, which will lie at `start`.
inline void put_end(ByteVector& directory, std::uint64_t count, std::uint64_t start) {
  const std::uint64_t size = directory.size();
  if (count >= kSee64Count || size >= kSee64 || start >= kSee64) {
    put(directory,
        End64{.count_on_disk = count, .count = count, .directory_size = size, .directory_offset = start},
        End64Locator{.offset = start + size});
  }
  const auto narrow = static_cast<std::uint16_t>(std::min<std::uint64_t>(count, kSee64Count));
  put(directory, End{.count_on_disk = narrow,
                     .count = narrow,
                     .directory_size = clamp32(size),
                     .directory_offset = clamp32(start)});
}

}  // namespace tensorcall::serde::zip
