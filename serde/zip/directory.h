// Parses the headers of a zip archive, for messages and for files. Throws SerializationError.
#pragma once

#include <cstdint>
#include <string_view>

#include "serde/bytes/byte_io.h"
#include "serde/zip/format.h"

namespace tensorcall::serde::zip {

inline ByteSpan range(ByteSpan bytes, std::uint64_t offset, std::uint64_t size) {
  if (offset > bytes.size() || size > bytes.size() - offset) refuse("the zip archive points outside itself");
  return bytes.subspan(offset, size);
}

template <class Header>
Header read_header(Cursor& input) {
  const auto header = input.read<Header>();
  if (header.signature != Header::kSignature)
    refuse("the zip archive is damaged: a header is not where it should be");
  return header;
}

template <class Header>
Header header_at(ByteSpan bytes, std::uint64_t offset) {
  Cursor input(range(bytes, offset, sizeof(Header)));
  return read_header<Header>(input);
}

// Where the directory is, in the 64-bit form whichever the archive uses. `archive` ends with the End
// header, and lacks its first `omitted` bytes.
inline End64 read_end(ByteSpan archive, std::uint64_t omitted = 0) {
  if (archive.size() < sizeof(End)) refuse("the body is too short to be a zip archive");
  const auto end = Cursor(archive.last(sizeof(End))).read<End>();
  if (end.signature != End::kSignature) refuse("the body is not a zip archive, or is truncated");
  const ByteSpan before = archive.first(archive.size() - sizeof end);
  const bool wide =
      end.count == kSee64Count || end.directory_size == kSee64 || end.directory_offset == kSee64;
  if (wide && before.size() >= sizeof(End64Locator)) {
    // Some writers leave the locator out when the count is exactly 65535.
    const auto locator = Cursor(before.last(sizeof(End64Locator))).read<End64Locator>();
    if (locator.signature == End64Locator::kSignature)
      return header_at<End64>(before, locator.offset - omitted);
  }
  return {.count = end.count, .directory_size = end.directory_size, .directory_offset = end.directory_offset};
}

// Before anything is allocated for the entries.
inline void check_count(const End64& end) {
  if (end.count > end.directory_size / sizeof(DirectoryEntry))
    refuse("the zip archive is damaged: it lacks records that it counts");
}

// The ZIP64 extra field, or nothing.
inline ByteSpan wide_fields(ByteSpan extra) {
  for (Cursor input(extra); !input.at_end();) {
    const auto field = input.read<ExtraField>();
    const ByteSpan contents = input.take(field.size);
    if (field.tag == kZip64Tag) return contents;
  }
  return {};
}

struct Entry {
  std::uint64_t data_offset(const LocalHeader& header) const noexcept {
    return header_offset + sizeof header + header.record.name_size + header.record.extra_size;
  }

  std::string_view path;
  std::uint64_t size;
  std::uint64_t stored_size;
  std::uint64_t header_offset;
  std::uint32_t crc;
  std::uint16_t method;
  bool encrypted;
};

inline Entry read_entry(Cursor& directory) {
  const auto entry = read_header<DirectoryEntry>(directory);
  const std::string_view path = chars_of(directory.take(entry.record.name_size));
  Cursor wide(wide_fields(directory.take(entry.record.extra_size)));
  directory.take(entry.comment_size);
  const auto widen = [&](std::uint32_t field) {
    return field == kSee64 ? wide.read<std::uint64_t>() : field;
  };
  const std::uint64_t size = widen(entry.record.size);
  const std::uint64_t stored_size = widen(entry.record.stored_size);
  const bool encrypted = (entry.record.flags & kEncrypted) != 0;
  return {path,     size, stored_size, widen(entry.header_offset), entry.record.crc, entry.record.method,
          encrypted};
}

}  // namespace tensorcall::serde::zip
