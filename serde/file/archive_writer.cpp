#include "serde/file/archive_writer.h"

#include <algorithm>

#include "core/strided.h"
#include "serde/checksum.h"
#include "serde/file/system.h"
#include "serde/zip_headers.h"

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

void ArchiveWriter::add(std::string_view name, const detail::TensorBody& tensor) {
  if (tensor.layout != detail::Layout::scattered) return add(name, tensor.buffer.bytes());
  const core::Runs runs(tensor);
  add_record(name, tensor.nbytes, [&] {
    runs.for_each([&](const std::byte* run) { append({run, runs.run_bytes()}); });
  });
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
