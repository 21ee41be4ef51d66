#include "agents/membership/control_codec.h"

#include <memory>

#include <fmt/core.h>
#include <libdeflate.h>

#include <tensorcall/error.h>

#include "serde/control/control.h"

namespace tensorcall::agents {
namespace {

// A smaller message takes longer to compress than to send.
constexpr std::size_t kSmallestDeflated = 2048;
// As much as a control link takes in one frame.
constexpr std::int32_t kLargestInflated = 64 << 20;
constexpr int kFastestDeflateLevel = 1;

wire::Control parse_control(std::string_view bytes) {
  return serde::from_thrift<wire::Control>(std::as_bytes(std::span(bytes)));
}

}  // namespace

std::string encode_control(const wire::Control& message) {
  std::string plain = serde::to_thrift(message);
  if (plain.size() < kSmallestDeflated || plain.size() > kLargestInflated) return plain;
  const std::unique_ptr<libdeflate_compressor, void (*)(libdeflate_compressor*)> compressor(
      libdeflate_alloc_compressor(kFastestDeflateLevel), libdeflate_free_compressor);
  if (!compressor) return plain;
  wire::Control wrapped;
  wrapped.__isset.deflated = true;
  wrapped.deflated.size = static_cast<std::int32_t>(plain.size());
  std::string& bytes = wrapped.deflated.bytes;
  bytes.resize(plain.size());
  // This gives 0 if the result would be larger than the input.
  bytes.resize(
      libdeflate_deflate_compress(compressor.get(), plain.data(), plain.size(), bytes.data(), bytes.size()));
  if (bytes.empty()) return plain;
  return serde::to_thrift(wrapped);
}

wire::Control decode_control(std::string_view bytes) {
  wire::Control message = parse_control(bytes);
  if (!message.__isset.deflated) return message;
  const wire::Deflated& deflated = message.deflated;
  if (deflated.size <= 0 || deflated.size > kLargestInflated)
    throw SerializationError(fmt::format("a control message cannot have {} bytes", deflated.size));
  const std::unique_ptr<libdeflate_decompressor, void (*)(libdeflate_decompressor*)> decompressor(
      libdeflate_alloc_decompressor(), libdeflate_free_decompressor);
  if (!decompressor) throw std::bad_alloc();
  std::string plain(deflated.size, '\0');
  if (libdeflate_deflate_decompress(decompressor.get(), deflated.bytes.data(), deflated.bytes.size(),
                                    plain.data(), plain.size(), nullptr) != LIBDEFLATE_SUCCESS)
    throw SerializationError("a compressed control message is malformed");
  return parse_control(plain);
}

}  // namespace tensorcall::agents
