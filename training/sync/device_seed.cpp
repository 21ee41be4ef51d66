#include "training/sync/device_seed.h"

namespace tensorcall::training {

void DeviceSeed::allow(bool is_allowed) {
  std::unique_lock lock(mutex_);
  is_allowed_ = is_allowed;
  if (is_allowed) return;
  model_.reset();
  addresses_.clear();
  lock.unlock();
  const std::lock_guard reading(reading_);
}

bool DeviceSeed::is_allowed() {
  const std::lock_guard lock(mutex_);
  return is_allowed_;
}

bool DeviceSeed::offer(const TensorDict& model, Addresses addresses) {
  const std::lock_guard lock(mutex_);
  if (!is_allowed_) return false;
  model_ = std::make_shared<const TensorDict>(model);
  addresses_ = std::move(addresses);
  return true;
}

void DeviceSeed::drop_pending() {
  const std::lock_guard lock(mutex_);
  for (auto& [digest, address] : addresses_) address.pending.reset();
}

Parcel DeviceSeed::read(const std::vector<Digest>& blocks) {
  const std::lock_guard reading(reading_);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const TensorDict> model = model_;
  if (!model) return {};
  std::vector<Address> addresses;
  for (const Digest& digest : blocks) {
    const auto found = addresses_.find(digest);
    if (found == addresses_.end()) return {};
    addresses.push_back(found->second);
  }
  lock.unlock();

  Parcel parcel(blocks.size());
  std::vector<std::size_t> unread;
  std::vector<const Place*> places;
  for (std::size_t i = 0; i != blocks.size(); ++i) {
    if (const auto& [place, pending] = addresses[i]; pending && pending->encoding == Encoding::plain) {
      parcel[i] = *pending;
    } else {
      unread.push_back(i);
      places.push_back(&place);
    }
  }
  bool has_all = true;
  Weights(*model).read(places, [&](std::size_t index, std::span<const std::byte> bytes) {
    const std::size_t i = unread[index];
    std::optional<Bytes> block = if_it_matches(Buffer::copy_of(bytes), addresses[i].pending, blocks[i]);
    has_all = has_all && block;
    if (block) parcel[i].bytes = std::move(*block);
  });
  return has_all ? parcel : Parcel();
}

std::optional<Bytes> if_it_matches(Buffer block, const std::optional<EncodedBlock>& pending, Digest digest) {
  if (digest_of(block.bytes()) == digest) return Bytes(std::move(block));
  if (!pending || pending->encoding != Encoding::sparse) return std::nullopt;
  apply_sparse(pending->bytes, block.bytes());
  return digest_of(block.bytes()) == digest ? std::optional(Bytes(std::move(block))) : std::nullopt;
}

}  // namespace tensorcall::training
