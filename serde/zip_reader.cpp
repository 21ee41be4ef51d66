#include "serde/zip_reader.h"

#include <algorithm>

#include "serde/checksum.h"
#include "serde/zip_format.h"

namespace tensorcall::serde {
namespace {

ByteSpan range(ByteSpan bytes, std::uint64_t offset, std::uint64_t size) {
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

// Where the directory is, in the 64-bit form whichever the archive uses.
zip::End64 read_end(ByteSpan archive) {
  if (archive.size() < sizeof(zip::End)) refuse("the body is too short to be a zip archive");
  const auto end = Cursor(archive.last(sizeof(zip::End))).read<zip::End>();
  if (end.signature != zip::End::kSignature) refuse("the body is not a zip archive, or is truncated");
  const ByteSpan before = archive.first(archive.size() - sizeof end);
  const bool wide = end.count == zip::kSee64Count || end.directory_size == zip::kSee64 ||
                    end.directory_offset == zip::kSee64;
  if (wide && before.size() >= sizeof(zip::End64Locator)) {
    // Some writers leave the locator out when the count is exactly 65535.
    const auto locator = Cursor(before.last(sizeof(zip::End64Locator))).read<zip::End64Locator>();
    if (locator.signature == zip::End64Locator::kSignature)
      return header_at<zip::End64>(before, locator.offset);
  }
  return {.count = end.count, .directory_size = end.directory_size, .directory_offset = end.directory_offset};
}

// The ZIP64 extra field, or nothing.
ByteSpan wide_fields(ByteSpan extra) {
  for (Cursor input(extra); !input.at_end();) {
    const auto field = input.read<zip::ExtraField>();
    const ByteSpan contents = input.take(field.size);
    if (field.tag == zip::kZip64Tag) return contents;
  }
  return {};
}

struct Entry {
  std::string_view path;
  std::uint64_t size;
  std::uint64_t header_offset;
  std::uint32_t crc;
};

Entry read_entry(Cursor& directory) {
  const auto entry = read_header<zip::DirectoryEntry>(directory);
  const std::string_view path = chars_of(directory.take(entry.record.name_size));
  Cursor wide(wide_fields(directory.take(entry.record.extra_size)));
  directory.take(entry.comment_size);
  const auto widen = [&](std::uint32_t field) {
    return field == zip::kSee64 ? wide.read<std::uint64_t>() : field;
  };
  const std::uint64_t size = widen(entry.record.size);
  const std::uint64_t stored_size = widen(entry.record.stored_size);
  if (entry.record.method != zip::kStored || (entry.record.flags & zip::kEncrypted) != 0 ||
      stored_size != size) {
    refuse("the zip archive has a compressed or encrypted record");
  }
  return {path, size, widen(entry.header_offset), entry.record.crc};
}

}  // namespace

ZipReader::ZipReader(ByteSpan archive, const Limits& limits, std::size_t extra_records) {
  const zip::End64 end = read_end(archive);
  const std::uint64_t count = end.count;
  const ByteSpan directory = range(archive, end.directory_offset, end.directory_size);
  check_limit(directory.size(), limits.max_metadata_bytes, "max_metadata_bytes");
  if (count > directory.size() / sizeof(zip::DirectoryEntry))
    refuse("the zip archive lacks records that it counts");
  check_limit(count - std::min<std::uint64_t>(count, extra_records), limits.max_tensors, "max_tensors");
  directory_ = Buffer::copy_of(directory);
  records_.reserve(count);

  const ByteSpan contents = archive.first(end.directory_offset);
  Cursor input(directory_.bytes());
  std::string_view folder;
  std::uint64_t used = 0;
  while (records_.size() != count) {
    const Entry entry = read_entry(input);
    if (records_.empty()) folder = entry.path.substr(0, entry.path.find('/') + 1);
    if (folder.empty() || !entry.path.starts_with(folder))
      refuse("the zip archive's records are not in one folder");
    // Records that overlapped could make a small archive cost any amount of checking or copying.
    if (entry.header_offset < used) refuse("the zip archive's records overlap or are out of order");
    const auto header = header_at<zip::LocalHeader>(contents, entry.header_offset);
    const std::uint64_t start =
        entry.header_offset + sizeof header + header.record.name_size + header.record.extra_size;
    records_.push_back({entry.path.substr(folder.size()), range(contents, start, entry.size), entry.crc});
    used = start + entry.size;
  }
}

const ZipReader::Record* ZipReader::find(std::string_view name) {
  // Looks a little ahead, to step over the small records that lie between data.pkl and the tensors.
  constexpr std::size_t kLookahead = 4;
  for (std::size_t i = expected_; i < std::min(expected_ + kLookahead, records_.size()); ++i) {
    if (records_[i].name != name) continue;
    expected_ = i + 1;
    return &records_[i];
  }
  if (by_name_.empty()) {
    by_name_.reserve(records_.size());
    for (const Record& record : records_) by_name_.push_back(&record);
    std::sort(by_name_.begin(), by_name_.end(),
              [](const Record* a, const Record* b) { return a->name < b->name; });
  }
  const auto found = std::partition_point(by_name_.begin(), by_name_.end(),
                                          [&](const Record* each) { return each->name < name; });
  return found != by_name_.end() && (*found)->name == name ? *found : nullptr;
}

void ZipReader::verify_checksums() const {
  for (std::size_t i = 0; i != records_.size(); ++i) {
    if (crc32(records_[i].data) != records_[i].crc) {
      refuse("the message was corrupted on its way: zip record {} does not match its checksum", i);
    }
  }
}

}  // namespace tensorcall::serde
