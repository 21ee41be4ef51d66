#include "training/sync/parcel.h"

#include <algorithm>

#include "training/sync/messages.h"

namespace tensorcall::training {
namespace {

// A larger buffer would arrive in shared memory, where keeping it costs the sender memory too.
constexpr std::size_t kMostShared = 15 << 10;

struct BlockHead {
  std::uint32_t size = 0;
  std::uint32_t encoding = 0;
};

}  // namespace

PackedParcel pack_parcel(const Parcel& parcel) {
  std::vector<BlockHead> heads;
  heads.reserve(parcel.size());
  for (const auto& [encoding, bytes] : parcel)
    heads.push_back({static_cast<std::uint32_t>(bytes.size()), static_cast<std::uint32_t>(encoding)});
  std::vector<Bytes> buffers;
  for (std::size_t first = 0, end = 0; first != parcel.size(); first = end) {
    std::size_t size = heads[end++].size;
    while (end != parcel.size() && size + heads[end].size <= kMostShared) size += heads[end++].size;
    if (size == 0) continue;
    if (end - first == 1) {
      buffers.push_back(parcel[first].bytes);
      continue;
    }
    Buffer joined = Buffer::allocate(size);
    std::byte* out = joined.data();
    for (const EncodedBlock& block : std::span(parcel).subspan(first, end - first))
      out = std::copy_n(block.bytes.data(), block.bytes.size(), out);
    buffers.emplace_back(std::move(joined));
  }
  return {as_bytes(heads), std::move(buffers)};
}

Parcel unpack_parcel(const PackedParcel& packed) {
  const auto& [heads, buffers] = packed;
  Parcel parcel;
  parcel.reserve(heads.size() / sizeof(BlockHead));
  auto buffer = buffers.begin();
  std::size_t at = 0;
  for (const auto [size, encoding] : as_records<BlockHead>(heads)) {
    EncodedBlock& block = parcel.emplace_back(EncodedBlock{static_cast<Encoding>(encoding)});
    if (size == 0) continue;
    if (buffer == buffers.end() || size > buffer->size() - at)
      throw SerializationError("a parcel of the model arrived malformed");
    block.bytes = Bytes(buffer->buffer().slice(at, size));
    if ((at += size) != buffer->size()) continue;
    ++buffer;
    at = 0;
  }
  return parcel;
}

}  // namespace tensorcall::training
