#include "training/sync/device_seed.h"

namespace tensorcall::training {

void DeviceSeed::allow(bool is_allowed) {
  const std::lock_guard lock(mutex_);
  is_allowed_ = is_allowed;
  if (is_allowed) return;
  model_ = {};
  addresses_.clear();
}

bool DeviceSeed::is_allowed() {
  const std::lock_guard lock(mutex_);
  return is_allowed_;
}

bool DeviceSeed::offer(const TensorDict& model, Addresses addresses) {
  const std::lock_guard lock(mutex_);
  if (!is_allowed_) return false;
  model_ = model;
  addresses_ = std::move(addresses);
  return true;
}

void DeviceSeed::drop_pending() {
  const std::lock_guard lock(mutex_);
  for (auto& [digest, address] : addresses_) address.pending.reset();
}

Parcel DeviceSeed::read(const std::vector<Digest>& blocks) {
  const std::lock_guard lock(mutex_);
  Parcel parcel(blocks.size());
  std::vector<std::size_t> unread;
  std::vector<const Place*> places;
  for (std::size_t i = 0; i != blocks.size(); ++i) {
    const auto found = addresses_.find(blocks[i]);
    if (found == addresses_.end()) return {};
    if (const auto& [place, pending] = found->second; pending && pending->encoding == Encoding::plain) {
      parcel[i] = *pending;
    } else {
      unread.push_back(i);
      places.push_back(&place);
    }
  }
  bool has_all = true;
  Weights(model_).read(places, [&](std::size_t index, std::span<const std::byte> bytes) {
    const Digest digest = blocks[unread[index]];
    std::optional<Bytes> block = if_it_matches(Buffer::copy_of(bytes), addresses_.at(digest).pending, digest);
    has_all = has_all && block;
    if (block) parcel[unread[index]].bytes = std::move(*block);
  });
  return has_all ? parcel : Parcel();
}

std::optional<Bytes> if_it_matches(Buffer block, const std::optional<Encoded>& pending, Digest digest) {
  if (digest_of(block.bytes()) == digest) return Bytes(std::move(block));
  if (!pending || pending->encoding != Encoding::sparse) return std::nullopt;
  apply_sparse(pending->bytes, block.bytes());
  return digest_of(block.bytes()) == digest ? std::optional(Bytes(std::move(block))) : std::nullopt;
}

}  // namespace tensorcall::training
