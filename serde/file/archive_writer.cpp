#include "serde/file/archive_writer.h"

#include <algorithm>
#include <array>

#include "core/values/strided.h"
#include "serde/bytes/checksum.h"
#include "serde/file/system.h"
#include "serde/zip/headers.h"

namespace tensorcall::serde::file {

ArchiveWriter::ArchiveWriter(Output& output) : output_(output), buffer_(Buffer::allocate(kChunk)) {}

template <class Append>
void ArchiveWriter::add_record(std::string_view name, std::uint64_t size, Append append_data) {
  zip::RecordHeaders headers{name, size, offset_ + filled_};
  ByteVector local;
  headers.put_local(local);
  // A header that is not split is either still in the buffer below, or wholly in the file.
  if (local.size() > kChunk - filled_) flush();
  append(local);
  summed_ = filled_;
  crc_ = 0;
  append_data();
  sum();

  headers.crc = crc_;
  local.resize(0);
  headers.put_local(local);
  if (headers.offset >= offset_) {
    std::copy(local.begin(), local.end(), buffer_.data() + (headers.offset - offset_));
  } else {
    output_.write(headers.offset, local);
  }
  headers.put_entry(directory_);
  ++count_;
}

void ArchiveWriter::add(std::string_view name, ByteSpan data) {
  add_record(name, data.size(), [&] { append(data); });
}

void ArchiveWriter::add(std::string_view name, const Record& record) {
  add_record(name, record.size(), [&] {
    if (record.gathered != nullptr) {
      const core::Runs runs(*record.gathered);
      return runs.for_each([&](const std::byte* run) { append({run, runs.run_bytes()}); });
    }
    append_zeros(record.padding);
    record.used.empty() ? append(record.memory) : append_used(record);
  });
}

void ArchiveWriter::append_used(const Record& record) {
  const std::vector<bool>& used = record.used;
  for (auto first = used.begin(); first != used.end();) {
    const auto last = std::find(first, used.end(), !*first);
    const ByteSpan run =
        record.memory.subspan((first - used.begin()) * record.unit, (last - first) * record.unit);
    *first ? append(run) : append_zeros(run.size());
    first = last;
  }
}

void ArchiveWriter::append_zeros(std::size_t count) {
  static constexpr std::array<std::byte, 4096> kZeros{};
  for (; count > kZeros.size(); count -= kZeros.size()) append(kZeros);
  append(std::span(kZeros).first(count));
}

void ArchiveWriter::finish() {
  zip::put_end(directory_, count_, offset_ + filled_);
  append(directory_);
  flush();
}

void ArchiveWriter::append(ByteSpan bytes) {
  while (!bytes.empty()) {
    if (filled_ == kChunk) flush();
    const std::size_t count = std::min(bytes.size(), kChunk - filled_);
    std::memcpy(buffer_.data() + filled_, bytes.data(), count);
    filled_ += count;
    bytes = bytes.subspan(count);
  }
}

void ArchiveWriter::sum() {
  crc_ = crc32(buffer_.bytes().subspan(summed_, filled_ - summed_), crc_);
  summed_ = filled_;
}

void ArchiveWriter::flush() {
  sum();
  output_.write(offset_, buffer_.bytes().first(filled_));
  offset_ += filled_;
  filled_ = summed_ = 0;
}

}  // namespace tensorcall::serde::file
