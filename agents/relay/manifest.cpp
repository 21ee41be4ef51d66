#include "agents/relay/manifest.h"

#include "serde/bytes/byte_io.h"

namespace tensorcall::agents::relay {

Manifest Manifest::decode(const Buffer& buffer) {
  // It bounds what the bookkeeping of chunks costs.
  constexpr std::uint64_t kFewestChunkBytes = 4096;
  serde::Cursor input(buffer.bytes());
  Manifest manifest;
  manifest.bytes = input.read<std::uint64_t>();
  manifest.chunk_bytes = input.read<std::uint64_t>();
  manifest.id = input.read<CopyId>();
  manifest.root_number = input.read<std::uint64_t>();
  manifest.followers = input.read<std::uint32_t>();
  for (auto count = input.read<std::uint32_t>(); count != 0; --count)
    manifest.sources.push_back(input.read<Source>());
  std::uint64_t sum = 0;
  while (!input.at_end())
    sum = serde::saturating_add(sum, manifest.sizes.emplace_back(input.read<std::uint64_t>()));
  if (sum != manifest.bytes || manifest.chunk_bytes < kFewestChunkBytes || manifest.chunk_bytes > sum)
    serde::refuse("the sizes in the manifest of a relayed request do not fit together");
  return manifest;
}

Buffer Manifest::encode() const {
  serde::ByteVector out;
  serde::put(out, bytes, chunk_bytes, id, root_number, followers, static_cast<std::uint32_t>(sources.size()));
  serde::put_bytes(out, std::as_bytes(std::span(sources)));
  serde::put_bytes(out, std::as_bytes(std::span(sizes)));
  Buffer buffer = Buffer::copy_of(out);
  buffer.storage()->mark_stable();
  return buffer;
}

}  // namespace tensorcall::agents::relay
