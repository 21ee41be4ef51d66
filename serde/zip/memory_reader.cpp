#include "serde/zip/memory_reader.h"

#include <algorithm>

#include "serde/bytes/checksum.h"
#include "serde/zip/directory.h"

namespace tensorcall::serde {

// The headers count offsets in the whole archive, with the data that is apart.
ZipReader::ZipReader(ByteSpan archive, const Limits& limits, std::size_t extra_records,
                     std::span<const Frame::Part> apart) {
  std::uint64_t all_apart = 0;
  for (const Frame::Part& part : apart) all_apart += part.buffer.size();
  const zip::End64 end = zip::read_end(archive, all_apart);
  const std::uint64_t count = end.count;
  const ByteSpan directory = zip::range(archive, end.directory_offset - all_apart, end.directory_size);
  check_limit(directory.size(), limits.max_metadata_bytes, "max_metadata_bytes");
  zip::check_count(end);
  check_limit(count - std::min<std::uint64_t>(count, extra_records), limits.max_tensors, "max_tensors");
  directory_ = Buffer::copy_of(directory);
  records_.reserve(count);

  const ByteSpan contents = archive.first(end.directory_offset - all_apart);
  Cursor input(directory_.bytes());
  std::string_view folder;
  std::uint64_t used = 0;
  std::uint64_t skipped = 0;
  while (records_.size() != count) {
    const zip::Entry entry = zip::read_entry(input);
    if (entry.method != zip::kStored || entry.encrypted || entry.stored_size != entry.size)
      refuse("the zip archive has a compressed or encrypted record");
    if (records_.empty()) folder = entry.path.substr(0, entry.path.find('/') + 1);
    if (folder.empty() || !entry.path.starts_with(folder))
      refuse("the zip archive's records are not in one folder");
    // Records that overlapped could make a small archive cost any amount of checking or copying.
    if (entry.header_offset < used) refuse("the zip archive's records overlap or are out of order");
    const std::uint64_t start =
        entry.data_offset(zip::header_at<zip::LocalHeader>(contents, entry.header_offset - skipped));
    used = start + entry.size;
    const std::string_view name = entry.path.substr(folder.size());
    if (apart.empty() || entry.size < zip::kSmallestApart || !name.starts_with(kTensorFolder)) {
      records_.push_back({name, zip::range(contents, start - skipped, entry.size), entry.crc, nullptr});
      continue;
    }
    const Buffer& data = apart.front().buffer;
    if (data.size() != entry.size) refuse("the zip archive has a record that differs from its buffer");
    records_.push_back({name, data.bytes(), entry.crc, &data});
    skipped += entry.size;
    apart = apart.subspan(1);
  }
  if (!apart.empty()) refuse("the message has a buffer that is no record of its zip archive");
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
