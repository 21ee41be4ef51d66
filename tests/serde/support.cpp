#include "tests/serde/support.h"

#include <algorithm>

#include "serde/bytes/byte_io.h"
#include "serde/zip/format.h"

namespace tensorcall {

void PrintTo(const Value& value, std::ostream* out) {
  using enum Value::Kind;
  *out << to_string(value.kind()) << '(';
  if (value.kind() == integer) *out << value.as<std::int64_t>();
  if (value.kind() == real) *out << value.as<double>();
  if (value.kind() == text) *out << value.text().substr(0, 40);
  if (value.kind() == tensor) *out << testing::PrintToString(value.as<Tensor>().shape());
  if (value.kind() >= list && value.kind() <= frozenset) *out << testing::PrintToString(value.items());
  if (value.kind() >= dict) *out << testing::PrintToString(value.entries());
  *out << ')';
}

namespace serde::test {

Frame encoded(const Arguments& values, const EncodeOptions& options) {
  Frame frame;
  Preamble preamble;
  encode(values, options, preamble, frame);
  write_preamble(preamble, frame);
  return frame;
}

Frame delivered(const Frame& sent) {
  std::vector<std::string> buffers;
  for (const Frame::Part& part : sent.parts) {
    if (!part.continues) buffers.emplace_back();
    buffers.back() += chars_of(part.buffer.bytes());
  }
  Frame received{.head = sent.head};
  for (const std::string& buffer : buffers) received.parts.push_back({Buffer::copy_of(bytes_of(buffer))});
  return received;
}

Arguments decoded(Frame frame, const Limits& limits) {
  detail::Values values;
  decode(read_preamble(frame), frame, limits, values);
  return {values.begin(), values.end()};
}

Frame frame_of(Mode mode, std::string_view head, const std::vector<Buffer>& parts) {
  Frame frame;
  frame.head.resize(sizeof(Preamble));
  put_bytes(frame.head, bytes_of(head));
  for (const Buffer& part : parts) frame.parts.push_back({part});
  write_preamble({.mode = mode, .body_bytes = frame.size() - sizeof(Preamble)}, frame);
  return frame;
}

std::string stream_of(const Frame& frame) {
  return std::string(chars_of(frame.head).substr(sizeof(Preamble)));
}

// A record's header comes before its data, and all sizes but those of ZIP64 are in it.
std::vector<Buffer> whole_archive(const Frame& frame) {
  const Frame::Part* apart = frame.parts.begin();
  const Buffer archive =
      frame.head.size() != sizeof(Preamble) ? Buffer::copy_of(bytes_of(stream_of(frame))) : apart++->buffer;
  std::vector<Buffer> pieces;
  std::size_t offset = 0;
  while (apart != frame.parts.end()) {
    const zip::RecordFields record = Cursor(archive.bytes().subspan(offset)).read<zip::LocalHeader>().record;
    const Buffer header =
        archive.slice(offset, sizeof(zip::LocalHeader) + record.name_size + record.extra_size);
    const bool is_apart = record.size >= zip::kSmallestApart &&
                          chars_of(header.bytes()).find("/data/") != std::string_view::npos;
    offset += header.size();
    pieces.push_back(header);
    pieces.push_back(is_apart ? apart++->buffer
                              : archive.slice(std::exchange(offset, offset + record.size), record.size));
  }
  pieces.push_back(archive.slice(offset, archive.size() - offset));
  return pieces;
}

std::string archive_of(const Value& value, bool checksums) {
  std::string archive;
  for (const Buffer& piece : whole_archive(delivered(encoded({value}, {Mode::tensor_zip, checksums}))))
    archive += chars_of(piece.bytes());
  return archive;
}

Tensor counting(const Shape& shape, DType dtype, std::size_t first) {
  Tensor tensor = Tensor::empty(shape, dtype);
  for (std::byte& each : tensor.buffer().bytes()) each = static_cast<std::byte>(first++ % 251);
  return tensor;
}

std::string repeated(std::string_view text, std::size_t times) {
  std::string all;
  while (times-- != 0) all += text;
  return all;
}

}  // namespace serde::test
}  // namespace tensorcall
