#include "serde/zip/frame_writer.h"

#include <memory>
#include <utility>

#include "serde/bytes/checksum.h"
#include "serde/zip/headers.h"

namespace tensorcall::serde {
namespace {

// What a record with a name like "archive/data/123" takes, padding included.
constexpr std::size_t kUsualHeaderBytes = 128;
constexpr std::size_t kUsualEntryBytes = 64;

}  // namespace

ZipWriter::ZipWriter(bool checksums, std::size_t records) : checksums_(checksums) {
  own_.reserve(records * (kUsualHeaderBytes + zip::kSmallestApart + kUsualEntryBytes));
  directory_.reserve((records + 2) * kUsualEntryBytes);
}

void ZipWriter::add(std::string_view name, const Buffer& data) {
  ++tensors_;
  if (data.size() < zip::kSmallestApart) return add_copy(name, data.bytes());
  add_headers(name, data.bytes());
  apart_.push_back(data);
  bytes_apart_ += data.size();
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
  frame.parts.reserve(frame.parts.size() + 1 + apart_.size());
  if (!apart_.empty() && apart_.size() == tensors_) {
    put_bytes(frame.head, own_);
  } else {
    const auto bytes = std::make_shared<ByteVector>(std::move(own_));
    frame.parts.push_back({Buffer::adopt(bytes->data(), bytes->size(), bytes)});
    frame.parts.back().buffer.storage()->mark_stable();
  }
  for (Buffer& data : apart_) frame.parts.push_back({std::move(data)});
}

}  // namespace tensorcall::serde
