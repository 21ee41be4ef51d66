#include "serde/codec.h"

#include <algorithm>
#include <new>

#include <tensorcall/detail/value_access.h>

#include "core/device/device_parts.h"
#include "serde/bytes/byte_io.h"
#include "serde/bytes/checksum.h"
#include "serde/mode_selection.h"
#include "serde/pickle/lone_tensor.h"
#include "serde/pickle/message_body.h"
#include "serde/torch/tensor_zip.h"

namespace tensorcall::serde {
namespace {

// A zip's records carry their own checksums. The other bodies get one in a trailer, which ends the head.
std::uint32_t checksum(ByteSpan stream, const Frame& frame) {
  std::uint32_t crc = crc32(stream);
  for (const Frame::Part& part : frame.parts) {
    if (!core::is_on_device(part)) crc = crc32(part.buffer.bytes(), crc);
  }
  return crc;
}

void encode_body(Mode mode, std::span<const Value> values, const EncodeOptions& options, Frame& frame) try {
  switch (mode) {
    case Mode::payload_only:
      if (!values.empty()) frame.parts.push_back({detail::ValueAccess::buffer(values[0])});
      return;
    case Mode::tensor_zip:
      return encode_tensor_zip(values[0], options.checksums, frame, options.size_limits);
    case Mode::pickle:
      return encode_pickle(values, frame, options.references, options.size_limits);
  }
} catch (const std::bad_alloc&) {
  frame = {};
  refuse("there is not enough memory for the message's metadata, and for copies of its views with gaps");
}

// Returns the mode that it used.
[[gnu::noinline]] Mode encode_any(std::span<const Value> values, const EncodeOptions& options, Frame& frame) {
  if (options.mode) check_mode(*options.mode, values);
  const Mode mode = options.mode ? *options.mode : choose_mode(values);
  encode_body(mode, values, options, frame);
  if (options.checksums && mode != Mode::tensor_zip)
    put(frame.head, checksum(ByteSpan(frame.head).subspan(sizeof(Preamble)), frame));
  return mode;
}

// Returns what lies before the trailer.
ByteSpan verify_trailer(ByteSpan head, const Frame& frame) {
  Cursor input(head);
  input.need(sizeof(std::uint32_t));
  const ByteSpan stream = input.take(head.size() - sizeof(std::uint32_t));
  if (input.read<std::uint32_t>() != checksum(stream, frame)) {
    refuse("the message was corrupted on its way: it does not match its checksum");
  }
  return stream;
}

void land(Frame& frame) {
  const Buffer& first = std::find_if(frame.parts.begin(), frame.parts.end(), core::is_on_device)->buffer;
  // The reference outlasts the buffers that it replaces.
  if (auto* arriving = dynamic_cast<core::Arriving*>(first.storage()))
    detail::Ref<core::Arriving>::to(*arriving)->land(frame);
}

// The archive is the rest of the head, or else the first buffer.
Value decode_archive(ByteSpan stream, const Frame::Parts& parts, bool checksums, const Limits& limits) {
  if (parts.empty() || std::any_of(parts.begin(), parts.end(), core::is_on_device))
    refuse("a tensor zip message is not one archive in host memory");
  if (!stream.empty()) return decode_tensor_zip(stream, parts, checksums, limits);
  return decode_tensor_zip(parts[0].buffer.bytes(), std::span(parts).subspan(1), checksums, limits);
}

[[gnu::noinline]] void decode_any(const Preamble& preamble, ByteSpan stream, Frame& frame,
                                  const Limits& limits, detail::Values& values,
                                  std::span<const Value> references) {
  const bool checksums = (preamble.flags & Preamble::kChecksums) != 0;
  if (checksums && preamble.mode != Mode::tensor_zip) stream = verify_trailer(stream, frame);
  if (core::has_device_parts(frame)) land(frame);

  switch (preamble.mode) {
    case Mode::payload_only:
      if (!stream.empty() || frame.parts.size() > 1)
        refuse("a payload-only message has more than its payload");
      if (!frame.parts.empty()) values.emplace_back(Bytes(std::exchange(frame.parts[0].buffer, {})));
      return;
    case Mode::tensor_zip:
      return values.push_back(decode_archive(stream, std::exchange(frame.parts, {}), checksums, limits));
    case Mode::pickle:
      return decode_pickle(stream, frame, limits, values, references);
  }
}

}  // namespace

// This and `decode` are flattened around the case of a lone tensor, which is most of a small call's work
// here.
[[gnu::flatten, gnu::hot]] void encode(std::span<const Value> values, const EncodeOptions& options,
                                       Preamble& preamble, Frame& frame) {
  frame.head.resize(sizeof preamble);
  const bool is_plain = !options.checksums && options.mode.value_or(Mode::pickle) == Mode::pickle;
  preamble.mode =
      is_plain && write_lone_tensor(values, frame) ? Mode::pickle : encode_any(values, options, frame);
  preamble.flags = options.checksums ? Preamble::kChecksums : 0;
  preamble.extension_bytes = 0;
  preamble.body_bytes = frame.size() - sizeof preamble;
}

[[gnu::flatten, gnu::hot]] void decode(const Preamble& preamble, Frame& frame, const Limits& limits,
                                       detail::Values& values, std::span<const Value> references) {
  check_limit(sizeof preamble + preamble.extension_bytes + preamble.body_bytes, limits.max_message_bytes,
              "max_message_bytes");
  const ByteSpan stream = ByteSpan(frame.head).subspan(sizeof preamble + preamble.extension_bytes);
  const bool is_plain = preamble.mode == Mode::pickle && (preamble.flags & Preamble::kChecksums) == 0 &&
                        (frame.parts.empty() || !core::is_on_device(frame.parts[0]));
  // Tensors and Values check what they are given, and here it comes from the message.
  try {
    if (!is_plain || !read_lone_tensor(stream, frame, limits, values))
      decode_any(preamble, stream, frame, limits, values, references);
  } catch (const UsageError& error) {
    refuse("the message is malformed: {}", error.what());
  } catch (const TypeError& error) {
    refuse("the message is malformed: {}", error.what());
  }
}

void decode_head(Preamble preamble, Frame& frame, const Limits& limits, detail::Values& values) {
  if ((std::exchange(preamble.flags, 0) & Preamble::kChecksums) != 0) {
    Cursor(frame.head).need(sizeof preamble + preamble.extension_bytes + sizeof(std::uint32_t));
    frame.head.resize(frame.head.size() - sizeof(std::uint32_t));
  }
  decode(preamble, frame, limits, values);
}

}  // namespace tensorcall::serde
