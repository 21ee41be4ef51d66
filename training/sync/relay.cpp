#include "training/sync/relay.h"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>

#include "training/random.h"

namespace tensorcall::training {
namespace {

// A rank may make several objects for one model, and each has a relay.
std::string verb_of(std::uint64_t relay) { return fmt::format("relay{}", relay); }

std::size_t size_of(const Parcel& parcel) noexcept {
  std::size_t size = 0;
  for (const EncodedBlock& block : parcel) size += block.bytes.size();
  return size;
}

// The kernel does the reading, so that memory which is gone gives an error and not a fault. What is read
// leaves only if it has the digest that was asked for.
std::optional<Bytes> read_if_unchanged(const Relay::Address& address, Buffer copy) {
  const std::optional<EncodedBlock>& pending = address.pending;
  if (pending && pending->encoding == Encoding::plain) return pending->bytes;
  const iovec to{copy.data(), copy.size()};
  const iovec from{const_cast<std::byte*>(address.bytes.data()), std::min(copy.size(), address.bytes.size())};
  if (std::cmp_not_equal(::process_vm_readv(::getpid(), &to, 1, &from, 1, 0), copy.size()))
    return std::nullopt;
  return if_it_matches(std::move(copy), pending, address.digest);
}

}  // namespace

std::uint64_t Relay::id(const Service& service) {
  const std::lock_guard lock(mutex_);
  if (id_ != 0) return id_;
  const std::uint64_t id = unique_number();
  service.internal().serve(verb_of(id), [weak = weak_from_this()](Responder<PackedParcel> responder,
                                                                  const Bytes& asked) {
    const std::vector<Digest> digests = as_records<Digest>(asked);
    const auto self = weak.lock();
    responder.reply(pack_parcel(
        self && !digests.empty() ? self->find(digests[0], {digests.begin() + 1, digests.end()}) : Parcel()));
  });
  return id_ = id;
}

Future<PackedParcel> Relay::ask(const Service& service, Holder holder, Digest parcel,
                                const std::vector<Digest>& blocks) {
  std::vector<Digest> digests{parcel};
  digests.insert(digests.end(), blocks.begin(), blocks.end());
  return service.internal().start<PackedParcel>(holder.rank, verb_of(holder.relay), as_bytes(digests));
}

bool Relay::set_addresses(std::vector<Address> addresses) {
  const std::lock_guard lock(mutex_);
  addresses_ = std::move(addresses);
  are_sorted_ = false;
  return !addresses_.empty();
}

void Relay::drop_pending() {
  device_seed_.drop_pending();
  const std::lock_guard lock(mutex_);
  for (Address& address : addresses_) address.pending.reset();
}

void Relay::keep(Digest id, const Parcel& parcel) {
  const std::lock_guard lock(mutex_);
  if (!parcels_.emplace(id, parcel).second) return;
  oldest_first_.push_back(id);
  bytes_ += size_of(parcel);
}

void Relay::keep_at_most(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  for (; bytes_ > bytes; oldest_first_.pop_front())
    bytes_ -= size_of(parcels_.extract(oldest_first_.front()).mapped());
}

void Relay::drop_whole_blocks() {
  const std::lock_guard lock(mutex_);
  if (addresses_.empty()) return;
  std::erase_if(oldest_first_, [&](const Digest& id) {
    const Parcel& parcel = parcels_.at(id);
    if (std::ranges::any_of(parcel,
                            [](const EncodedBlock& block) { return block.encoding != Encoding::plain; }))
      return false;
    bytes_ -= size_of(parcel);
    return parcels_.erase(id) != 0;
  });
}

// The heap would return a parcel's pages to the system each time, and fresh ones cost more than the copy.
Buffer Relay::take_scratch(std::size_t size) {
  for (Buffer& scratch : scratch_) {
    if (scratch.storage() != nullptr && !scratch.storage()->unique()) continue;
    if (scratch.size() < size) scratch = Buffer::allocate(size);
    return scratch;
  }
  return Buffer::allocate(size);
}

Parcel Relay::find(Digest id, const std::vector<Digest>& blocks) {
  std::unique_lock lock(mutex_);
  if (const auto found = parcels_.find(id); found != parcels_.end()) return found->second;
  if (addresses_.empty()) {
    lock.unlock();
    return device_seed_.read(blocks);
  }
  if (!std::exchange(are_sorted_, true)) std::ranges::sort(addresses_, {}, &Address::digest);
  // Equal blocks lie in several places, of which some may not have been written yet.
  std::vector<std::vector<Address>> candidates;
  candidates.reserve(blocks.size());
  std::size_t size = 0;
  for (const Digest& digest : blocks) {
    candidates.emplace_back(std::ranges::lower_bound(addresses_, digest, {}, &Address::digest),
                            std::ranges::upper_bound(addresses_, digest, {}, &Address::digest));
    if (candidates.back().empty()) return {};
    size += candidates.back().front().bytes.size();
  }
  Buffer room = take_scratch(size);
  lock.unlock();
  Parcel parcel;
  for (const std::vector<Address>& places : candidates) {
    const Buffer copy = room.slice(0, places.front().bytes.size());
    room = room.slice(copy.size(), room.size() - copy.size());
    std::optional<Bytes> block;
    for (auto place = places.begin(); place != places.end() && !block; ++place)
      block = read_if_unchanged(*place, copy);
    if (!block) return {};
    parcel.push_back({Encoding::plain, std::move(*block)});
  }
  return parcel;
}

}  // namespace tensorcall::training
