#include "serde/zip_writer.h"

#include <algorithm>
#include <utility>

#include "serde/checksum.h"
#include "serde/zip_format.h"

namespace tensorcall::serde {
namespace {

// Referring to a record costs two more parts, and so two more pieces for the transport to gather.
constexpr std::size_t kShortRecord = 256;

// What a record with a name like "archive/data/123" takes, padding included.
constexpr std::size_t kUsualHeaderBytes = 128;
constexpr std::size_t kUsualEntryBytes = 64;

std::uint32_t clamp32(std::uint64_t number) {
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(number, zip::kSee64));
}

}  // namespace

ZipWriter::ZipWriter(bool checksums, std::size_t records) : checksums_(checksums) {
  own_.reserve(records * (kUsualHeaderBytes + kShortRecord));
  directory_.reserve((records + 2) * kUsualEntryBytes);
  insertions_.reserve(records);
}

void ZipWriter::add(std::string_view name, const Buffer& data) {
  if (data.size() <= kShortRecord) return add_copy(name, data.bytes());
  add_headers(name, data.bytes());
  insertions_.push_back({own_.size(), data});
  inserted_bytes_ += data.size();
}

void ZipWriter::add_copy(std::string_view name, ByteSpan data) {
  add_headers(name, data);
  put_bytes(own_, data);
}

void ZipWriter::add_headers(std::string_view name, ByteSpan data) {
  const std::uint64_t size = data.size();
  const std::uint64_t header_offset = offset();
  const bool large = size >= zip::kSee64;
  const bool far = header_offset >= zip::kSee64;
  zip::RecordFields record{.version_needed = large || far ? zip::kZip64Version : zip::kPlainVersion,
                           .crc = checksums_ ? crc32(data) : 0,
                           .stored_size = clamp32(size),
                           .size = clamp32(size),
                           .name_size = static_cast<std::uint16_t>(name.size())};
  ++count_;

  const std::uint16_t wide_sizes = large ? 2 * sizeof size : 0;
  const std::size_t extra = (large ? sizeof(zip::ExtraField) + wide_sizes : 0) + sizeof(zip::ExtraField);
  const std::uint16_t padding =
      -(header_offset + sizeof(zip::LocalHeader) + name.size() + extra) % Buffer::kAlignment;
  record.extra_size = static_cast<std::uint16_t>(extra + padding);
  put(own_, zip::LocalHeader{.record = record});
  put_bytes(own_, bytes_of(name));
  if (large) put(own_, zip::ExtraField{zip::kZip64Tag, wide_sizes}, size, size);
  put(own_, zip::ExtraField{zip::kPaddingTag, padding});
  std::memset(extend(own_, padding), 0, padding);

  const std::uint16_t wide = wide_sizes + (far ? sizeof header_offset : 0);
  record.extra_size = wide == 0 ? 0 : sizeof(zip::ExtraField) + wide;
  put(directory_, zip::DirectoryEntry{.record = record, .header_offset = clamp32(header_offset)});
  put_bytes(directory_, bytes_of(name));
  if (wide != 0) put(directory_, zip::ExtraField{zip::kZip64Tag, wide});
  if (large) put(directory_, size, size);
  if (far) put(directory_, header_offset);
}

void ZipWriter::add_end() {
  const std::uint64_t size = directory_.size();
  const std::uint64_t start = offset();
  if (count_ >= zip::kSee64Count || size >= zip::kSee64 || start >= zip::kSee64) {
    put(directory_,
        zip::End64{
            .count_on_disk = count_, .count = count_, .directory_size = size, .directory_offset = start},
        zip::End64Locator{.offset = start + size});
  }
  const auto count = static_cast<std::uint16_t>(std::min<std::uint64_t>(count_, zip::kSee64Count));
  put(directory_, zip::End{.count_on_disk = count,
                           .count = count,
                           .directory_size = clamp32(size),
                           .directory_offset = clamp32(start)});
}

void ZipWriter::finish(Frame& frame) {
  add_end();
  const Buffer own = Buffer::allocate(own_.size() + directory_.size());
  std::copy(directory_.begin(), directory_.end(), std::copy(own_.begin(), own_.end(), own.data()));

  frame.parts.reserve(frame.parts.size() + 2 * insertions_.size() + 1);
  std::size_t done = 0;
  const auto add_own = [&](std::size_t end) {
    frame.parts.push_back({own.slice(done, end - done), done != 0});
    done = end;
  };
  for (Insertion& insertion : insertions_) {
    add_own(insertion.at);
    frame.parts.push_back({std::move(insertion.data), true});
  }
  add_own(own.size());
}

}  // namespace tensorcall::serde
