#include "serde/file/archive_reader.h"

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <new>
#include <string>

#include <libdeflate.h>

#include "serde/bytes/checksum.h"
#include "serde/file/identify_format.h"
#include "serde/file/system.h"

namespace tensorcall::serde::file {
namespace {

constexpr std::string_view kIndex = "data.pkl";

// No deflate stream expands by more.
constexpr std::uint64_t kMostExpansion = 1032;
// A pickle takes many times its size to parse, so it may expand less than a tensor of zeros does.
constexpr std::uint64_t kSmallMetadata = std::uint64_t{16} << 20;
constexpr std::uint64_t kMostMetadataExpansion = 100;

zip::End64 find_end(const Input& input) {
  constexpr std::uint64_t kLongestEnd =
      sizeof(zip::End64) + sizeof(zip::End64Locator) + sizeof(zip::End) + 0xffff;
  const std::uint64_t omitted = input.size() - std::min(input.size(), kLongestEnd);
  const Buffer tail = input.read(omitted, input.size() - omitted);
  for (std::size_t size = tail.size(); size >= sizeof(zip::End); --size) {
    const ByteSpan archive = tail.bytes().first(size);
    const auto end = Cursor(archive.last(sizeof(zip::End))).read<zip::End>();
    if (end.signature == zip::End::kSignature && end.comment_size <= tail.size() - size)
      return zip::read_end(archive, omitted);
  }
  refuse(
      "it is truncated: it starts as a zip archive, but stops after {} bytes with no directory. "
      "Writing or copying it did not finish",
      input.size());
}

std::uint64_t physical_memory() {
  return static_cast<std::uint64_t>(::sysconf(_SC_PHYS_PAGES)) * ::getpagesize();
}

// torch.serialization.set_crc32_options(False) leaves every checksum zero.
void verify(const zip::Entry& entry, std::uint32_t crc) {
  if (entry.crc != 0 && entry.crc != crc)
    refuse("it is damaged: the record {} does not match its checksum", printable(entry.path));
}

}  // namespace

ArchiveReader::ArchiveReader(const Input& input, bool map) : input_(input) {
  const Buffer start = input.read(0, std::min(input.size(), kIdentifyingBytes));
  if (!starts_as_zip(start.bytes())) refuse("{}", describe_file(start.bytes(), input.size()));
  read_directory();
  find_checkpoint();
  check_expansion();
  if (map) mapping_ = input.map();
}

void ArchiveReader::read_directory() {
  const zip::End64 end = find_end(input_);
  zip::check_count(end);
  directory_ = input_.read(end.directory_offset, end.directory_size);
  for (Cursor entries(directory_.bytes()); records_.size() != end.count;) {
    records_.push_back({zip::read_entry(entries)});
    // Some Windows tools write paths with backslashes.
    const std::string_view path = records_.back().entry.path;
    std::ranges::replace(std::span(const_cast<char*>(path.data()), path.size()), '\\', '/');
  }
  // Records that overlapped could make a small file cost any amount of memory.
  std::ranges::sort(records_, {}, [](const Record& record) { return record.entry.header_offset; });
  std::uint64_t limit = end.directory_offset;
  for (std::size_t i = records_.size(); i-- != 0;) {
    records_[i].limit = limit;
    limit = std::min(limit, records_[i].entry.header_offset);
  }
}

void ArchiveReader::find_checkpoint() {
  std::vector<std::string_view> paths;
  std::optional<std::string_view> folder;
  for (const Record& record : records_) {
    const std::string_view path = record.entry.path;
    if (path.ends_with('/') || path.starts_with("__MACOSX/")) continue;
    paths.push_back(path);
    const std::string_view parent = path.substr(0, path.rfind('/') + 1);
    if (path.substr(parent.size()) != kIndex) continue;
    if (folder && folder != parent) {
      refuse("it is a zip archive of several checkpoints, such as '{}' and '{}': pack each one by itself",
             printable(*folder), printable(parent));
    }
    folder = parent;
  }
  if (!folder) refuse("{}", describe_archive(paths));

  // A tool that updates an archive may append a record of the same name.
  for (Record& record : records_) {
    if (record.entry.path.starts_with(*folder)) by_name_[record.entry.path.substr(folder->size())] = &record;
  }
  if (find("constants.pkl") != nullptr)
    refuse("it is a TorchScript archive, which holds code: save the model's state_dict() instead");
}

// Tensors of zeros compress as well as any bomb does, so only what cannot be loaded at all is refused.
void ArchiveReader::check_expansion() const {
  std::uint64_t room = physical_memory();
  for (const auto& [name, record] : by_name_) {
    if (record->entry.method == zip::kStored) continue;
    if (record->entry.size > room) {
      refuse(
          "it looks like a decompression bomb: it expands to more than this machine's {} bytes of memory. "
          "If you trust it, pack it again without compression",
          physical_memory());
    }
    room -= record->entry.size;
  }
}

ArchiveReader::Record* ArchiveReader::find(std::string_view name) {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : found->second;
}

std::optional<Buffer> ArchiveReader::metadata(std::string_view name) {
  const Record* record = find(name);
  if (record == nullptr) return std::nullopt;
  const zip::Entry& entry = record->entry;
  const std::uint64_t offset = data_offset(*record);
  if (entry.size > kSmallMetadata && entry.size / kMostMetadataExpansion > entry.stored_size) {
    refuse(
        "it looks like a decompression bomb: {} expands from {} bytes to {}. "
        "If you trust it, pack it again without compression",
        printable(entry.path), entry.stored_size, entry.size);
  }
  return read(entry, offset);
}

Buffer ArchiveReader::storage(std::string_view key, std::uint64_t size) {
  Record* record = find(std::string("data/").append(key));
  if (record == nullptr) refuse("it lacks data/{}, the record of one of its tensors", printable(key));
  if (record->entry.size != size) {
    refuse("it is damaged: the record {} has {} bytes, but its tensor needs {}",
           printable(record->entry.path), record->entry.size, size);
  }
  if (!record->storage) {
    const std::uint64_t offset = data_offset(*record);
    const bool mapped =
        mapping_.size() != 0 && record->entry.method == zip::kStored && offset % Buffer::kAlignment == 0;
    record->storage = mapped ? mapping_.slice(offset, size) : read(record->entry, offset);
  }
  return *record->storage;
}

// Also checks that the record is one that can be read, and that its sizes are possible.
std::uint64_t ArchiveReader::data_offset(const Record& record) const {
  const zip::Entry& entry = record.entry;
  if (entry.encrypted) refuse("it is an encrypted zip archive: pack it again without a password");
  if (entry.method != zip::kStored && entry.method != zip::kDeflated) {
    refuse(
        "it is compressed with zip method {}, such as Deflate64, bzip2 or LZMA: pack it again with deflate",
        entry.method);
  }
  const Buffer header = input_.read(entry.header_offset, sizeof(zip::LocalHeader));
  const std::uint64_t offset = entry.data_offset(zip::header_at<zip::LocalHeader>(header.bytes(), 0));
  if (offset > record.limit || entry.stored_size > record.limit - offset)
    refuse("it is damaged: the record {} overlaps what follows it", printable(entry.path));
  if (entry.method == zip::kStored ? entry.size != entry.stored_size
                                   : entry.size / kMostExpansion > entry.stored_size) {
    refuse("it is damaged: the record {} claims to hold {} bytes in {}", printable(entry.path), entry.size,
           entry.stored_size);
  }
  return offset;
}

Buffer ArchiveReader::read(const zip::Entry& entry, std::uint64_t offset) const {
  if (entry.method == zip::kDeflated) return inflate(entry, offset);
  Buffer data = allocate(entry.size);
  std::uint32_t crc = 0;
  for (std::size_t done = 0; done < data.size(); done += kChunk) {
    const std::span<std::byte> chunk = data.bytes().subspan(done, std::min(kChunk, data.size() - done));
    input_.read(offset + done, chunk);
    crc = crc32(chunk, crc);
  }
  verify(entry, crc);
  return data;
}

Buffer ArchiveReader::inflate(const zip::Entry& entry, std::uint64_t offset) const {
  const std::unique_ptr<libdeflate_decompressor, void (*)(libdeflate_decompressor*)> decompressor(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  if (!decompressor) throw std::bad_alloc();
  const Buffer packed = input_.read(offset, entry.stored_size);
  Buffer data = allocate(entry.size);
  if (libdeflate_deflate_decompress(decompressor.get(), packed.data(), packed.size(), data.data(),
                                    data.size(), nullptr) != LIBDEFLATE_SUCCESS) {
    refuse("it is damaged: the record {} does not decompress to its {} bytes", printable(entry.path),
           entry.size);
  }
  verify(entry, crc32(data.bytes()));
  return data;
}

}  // namespace tensorcall::serde::file
