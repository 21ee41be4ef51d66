// The headers of a zip archive, as they lie in it.
#pragma once

#include <cstdint>

namespace tensorcall::serde::zip {

// In a message, a tensor's record of this size or more travels apart from the archive, as a buffer of its
// own. A shorter one is quicker to copy in and out.
inline constexpr std::uint64_t kSmallestApart = std::uint64_t{1} << 10;

// A field that holds its highest value has moved to a ZIP64 structure.
inline constexpr std::uint16_t kSee64Count = 0xffff;
inline constexpr std::uint32_t kSee64 = 0xffffffff;

inline constexpr std::uint16_t kPlainVersion = 20;
inline constexpr std::uint16_t kZip64Version = 45;
inline constexpr std::uint16_t kEncrypted = 1;
inline constexpr std::uint16_t kStored = 0;
inline constexpr std::uint16_t kDeflated = 8;

inline constexpr std::uint16_t kZip64Tag = 1;
// "FB", with which PyTorch pads a header.
inline constexpr std::uint16_t kPaddingTag = 0x4246;

#pragma pack(push, 1)

// What both headers say about a record.
struct RecordFields {
  std::uint16_t version_needed = kPlainVersion;
  std::uint16_t flags = 0;
  std::uint16_t method = kStored;
  std::uint16_t time = 0;
  std::uint16_t date = 0x21;  // 1 January 1980, the earliest
  std::uint32_t crc = 0;
  std::uint32_t stored_size = 0;
  std::uint32_t size = 0;
  std::uint16_t name_size = 0;
  std::uint16_t extra_size = 0;
};

// Followed by the name, extra fields and the data.
struct LocalHeader {
  static constexpr std::uint32_t kSignature = 0x04034b50;

  std::uint32_t signature = kSignature;
  RecordFields record;
};

// Followed by the name, extra fields and a comment.
struct DirectoryEntry {
  static constexpr std::uint32_t kSignature = 0x02014b50;

  std::uint32_t signature = kSignature;
  std::uint16_t version_made_by = kZip64Version;
  RecordFields record;
  std::uint16_t comment_size = 0;
  std::uint16_t disk = 0;
  std::uint16_t internal_attributes = 0;
  std::uint32_t external_attributes = 0;
  std::uint32_t header_offset = 0;
};

struct ExtraField {
  std::uint16_t tag;
  std::uint16_t size;
};

struct End64 {
  static constexpr std::uint32_t kSignature = 0x06064b50;

  std::uint32_t signature = kSignature;
  std::uint64_t size_of_rest = 44;
  std::uint16_t version_made_by = kZip64Version;
  std::uint16_t version_needed = kZip64Version;
  std::uint32_t disk = 0;
  std::uint32_t directory_disk = 0;
  std::uint64_t count_on_disk = 0;
  std::uint64_t count = 0;
  std::uint64_t directory_size = 0;
  std::uint64_t directory_offset = 0;
};

struct End64Locator {
  static constexpr std::uint32_t kSignature = 0x07064b50;

  std::uint32_t signature = kSignature;
  std::uint32_t disk = 0;
  std::uint64_t offset = 0;
  std::uint32_t disk_count = 1;
};

struct End {
  static constexpr std::uint32_t kSignature = 0x06054b50;

  std::uint32_t signature = kSignature;
  std::uint16_t disk = 0;
  std::uint16_t directory_disk = 0;
  std::uint16_t count_on_disk = 0;
  std::uint16_t count = 0;
  std::uint32_t directory_size = 0;
  std::uint32_t directory_offset = 0;
  std::uint16_t comment_size = 0;
};

#pragma pack(pop)

static_assert(sizeof(LocalHeader) == 30 && sizeof(DirectoryEntry) == 46);
static_assert(sizeof(End64) == 56 && sizeof(End64Locator) == 20 && sizeof(End) == 22);

}  // namespace tensorcall::serde::zip
