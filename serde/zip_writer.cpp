#include "serde/zip_writer.h"

#include <memory>
#include <utility>

#include "serde/checksum.h"
#include "serde/zip_headers.h"

namespace tensorcall::serde {
namespace {

// Referring to a record costs two more parts, and so two more pieces for the transport to gather.
constexpr std::size_t kShortRecord = 256;

// What a record with a name like "archive/data/123" takes, padding included.
constexpr std::size_t kUsualHeaderBytes = 128;
constexpr std::size_t kUsualEntryBytes = 64;

}  // namespace

ZipWriter::ZipWriter(bool checksums, std::size_t records) : checksums_(checksums) {
  own_.reserve(records * (kUsualHeaderBytes + kShortRecord + kUsualEntryBytes));
  directory_.reserve((records + 2) * kUsualEntryBytes);
  insertions_.reserve(records);
}

void ZipWriter::add(std::string_view name, const Buffer& data) {
  ++tensors_;
  if (data.size() <= kShortRecord) return add_copy(name, data.bytes());
  add_headers(name, data.bytes());
  data.size() < zip::kSmallestApart ? insertions_.push_back({own_.size(), data}) : apart_.push_back(data);
  inserted_bytes_ += data.size();
}

void ZipWriter::add_copy(std::string_view name, ByteSpan data) {
  add_headers(name, data);
  put_bytes(own_, data);
}

void ZipWriter::add_headers(std::string_view name, ByteSpan data) {
  const zip::RecordHeaders headers{name, data.size(), offset(), checksums_ ? crc32(data) : 0};
  headers.put_local(own_);
  headers.put_entry(directory_);
  ++count_;
}

void ZipWriter::finish(Frame& frame) {
  zip::put_end(directory_, count_, offset());
  put_bytes(own_, directory_);
  frame.parts.reserve(frame.parts.size() + 2 * insertions_.size() + 1 + apart_.size());
  !apart_.empty() && apart_.size() == tensors_ ? put_bytes(frame.head, own_) : add_as_parts(frame);
  for (Buffer& data : apart_) frame.parts.push_back({std::move(data)});
}

void ZipWriter::add_as_parts(Frame& frame) {
  const auto bytes = std::make_shared<ByteVector>(std::move(own_));
  const Buffer own = Buffer::adopt(bytes->data(), bytes->size(), bytes);
  own.storage()->mark_stable();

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
