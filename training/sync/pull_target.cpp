#include "training/sync/pull_target.h"

#include <algorithm>

namespace tensorcall::training {
namespace {

std::pair<std::size_t, std::size_t> block_of(const Landing& landing) noexcept {
  return {landing.source, landing.block};
}

}  // namespace

PullTarget::PullTarget(const TensorDict& model, Listings listings, std::vector<Landing> landings)
    : model_(model), listings_(std::move(listings)), landings_(std::move(landings)), weights_(model) {
  if (!std::ranges::is_sorted(landings_, {}, block_of)) std::ranges::stable_sort(landings_, {}, block_of);
  for (const Landing& landing : landings_) bytes_ += weights_.size_of(landing.place);
}

std::vector<Relay::Address> PullTarget::addresses(const FetchedBlocks& pending) const {
  std::vector<Relay::Address> addresses;
  for (const auto& [source, block, place] : landings_) {
    const Tensor& tensor = weights_.tensor(place);
    if (!tensor.device().is_cpu()) return {};
    const std::span run = run_of(tensor, place.box);
    if (run.empty()) continue;
    addresses.push_back({listings_[source]->digests[block], run});
    if (const auto found = pending.find({source, block}); found != pending.end())
      addresses.back().pending = found->second;
  }
  return addresses;
}

bool PullTarget::hand_to(Relay& relay, const FetchedBlocks& pending) const {
  if (relay.set_addresses(addresses(pending))) return true;
  if (!model_.accelerator || !relay.device_seed().is_allowed()) return false;
  DeviceSeed::Addresses places;
  for (const auto& [source, block, place] : landings_) {
    const auto found = pending.find({source, block});
    places[listings_[source]->digests[block]] = {
        place, found != pending.end() ? std::optional(found->second) : std::nullopt};
  }
  return relay.device_seed().offer(model_, std::move(places));
}

std::span<const Need> PullTarget::needs(Contents contents) {
  using Kind = Listing::Origin::Kind;
  const auto is_worth_reading = [&](const Landing& landing) {
    return contents == Contents::anything ||
           (contents == Contents::last_version &&
            listings_[landing.source]->origins[landing.block].kind != Kind::rewritten);
  };
  std::vector<const Place*> places;
  for (const Landing& landing : landings_) {
    if (is_worth_reading(landing)) places.push_back(&landing.place);
  }
  const std::vector<Digest> digests = weights_.digests(places);

  needs_.clear();
  stale_.clear();
  stale_.reserve(landings_.size());
  auto next = digests.begin();
  for (const Landing& landing : landings_) {
    const Listing& listing = *listings_[landing.source];
    const Listing::Origin& origin = listing.origins[landing.block];
    const Digest* held = is_worth_reading(landing) ? &*next++ : nullptr;
    if (held && *held == listing.digests[landing.block]) continue;
    stale_.push_back(&landing.place);
    if (needs_.empty() || std::pair(needs_.back().source, needs_.back().block) != block_of(landing))
      needs_.push_back({landing.source, landing.block, true, 0, {&stale_.back(), 0}});
    Need& need = needs_.back();
    need.is_delta = need.is_delta && origin.kind == Kind::patched && held && *held == origin.before;
    need.size = need.is_delta ? origin.delta_size : listing.size_of(landing.block);
    need.places = {need.places.data(), need.places.size() + 1};
  }
  return needs_;
}

void PullTarget::write(std::span<const Need> needs, std::span<const EncodedBlock> data) {
  std::vector<Weights::Write> writes;
  for (std::size_t i = 0; i != needs.size(); ++i) {
    for (const Place* place : needs[i].places) writes.push_back({place, &data[i]});
  }
  weights_.write(std::move(writes));
}

bool PullTarget::copy_from(PullTarget& other) {
  // So many bytes at a time let an accelerator take many small tensors at once.
  constexpr std::size_t kAtOnce = 4 << 20;
  const auto find = [&](const Need& need) {
    const auto found =
        std::ranges::lower_bound(other.landings_, std::pair(need.source, need.block), {}, block_of);
    return found != other.landings_.end() && block_of(*found) == std::pair(need.source, need.block)
               ? &found->place
               : nullptr;
  };
  needs(Contents::nothing);
  const bool has_all = std::erase_if(needs_, [&](const Need& need) { return find(need) == nullptr; }) == 0;
  for (std::span<const Need> rest = needs_; !rest.empty();) {
    std::vector<const Place*> places;
    for (std::size_t size = 0; places.size() != rest.size() && size < kAtOnce;
         size += rest[places.size() - 1].size)
      places.push_back(find(rest[places.size()]));
    std::vector<EncodedBlock> data;
    other.weights_.read(places, [&](std::size_t i, std::span<const std::byte> bytes) {
      const bool is_in_place = other.weights_.tensor(*places[i]).device().is_cpu() &&
                               !run_of(other.weights_.tensor(*places[i]), places[i]->box).empty();
      data.push_back({Encoding::plain, is_in_place ? Bytes::view(bytes) : Bytes(bytes)});
    });
    write(rest.first(data.size()), data);
    rest = rest.subspan(data.size());
  }
  return has_all;
}

}  // namespace tensorcall::training
