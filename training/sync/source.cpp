#include "training/sync/source.h"

#include <algorithm>

#include <fmt/format.h>

#include "training/condition.h"

namespace tensorcall::training {
namespace {

void require_fit(bool holds) {
  if (!holds) throw SerializationError("the publisher's model does not fit the version that it was sent for");
}

}  // namespace

Source::Source(const Service& service, int rank, std::shared_ptr<const Listing> known)
    : service_(service.internal()), rank_(rank), known_(std::move(known)) {
  if (known_) opened_.stamp = known_->stamp;
}

Source::Source(Source&& other) noexcept
    : service_(other.service_),
      rank_(other.rank_),
      known_(other.known_),
      opened_(std::exchange(other.opened_, {})),
      listing_(std::move(other.listing_)),
      is_new_(std::move(other.is_new_)),
      join_(other.join_),
      has_finished_(other.has_finished_),
      seed_(other.seed_),
      link_rate_(other.link_rate_) {}

std::vector<Source> Source::open(const Service& service, const std::vector<int>& ranks, const Listings& known,
                                 std::uint64_t after) {
  std::vector<Source> sources;
  std::vector<Source*> behind;
  sources.reserve(ranks.size());
  for (std::size_t i = 0; i != ranks.size(); ++i)
    behind.push_back(&sources.emplace_back(Source(service, ranks[i], known.empty() ? nullptr : known[i])));

  const Clock::time_point deadline = deadline_after(service.timeout());
  while (true) {
    std::vector<Future<Opened>> futures(behind.size());
    std::ranges::transform(behind, futures.begin(),
                           [&](Source* source) { return source->start_to_open(after); });
    for (std::size_t i = 0; i != behind.size(); ++i) behind[i]->finish_opening(std::move(futures[i]), after);
    std::uint64_t latest = 0;
    for (const Source& source : sources) latest = std::max(latest, source.opened_.stamp.number);
    behind.clear();
    for (Source& source : sources) {
      if (source.opened_.stamp.number != latest) behind.push_back(&source);
    }
    if (behind.empty()) break;
    if (Clock::now() >= deadline)
      throw TimeoutError(
          fmt::format("the publishers of {} have not had the same version in time: rank {} has {}, "
                      "and another has {}",
                      service.title(), behind[0]->rank_, behind[0]->opened_.stamp.number, latest));
    after = latest - 1;
  }

  std::vector<Future<LayoutPatch>> patches(sources.size());
  for (std::size_t i = 0; i != sources.size(); ++i) {
    const Source& source = sources[i];
    source.listing_->stamp = source.opened_.stamp;
    if (source.opened_.described > source.known_version())
      patches[i] = source.start<LayoutPatch>(sync_verb::kLayout, source.known_version());
  }
  for (std::size_t i = 0; i != sources.size(); ++i) {
    Source& source = sources[i];
    if (source.known_) source.listing_->layout = source.known_->layout;
    if (source.known_) source.listing_->metadata = source.known_->metadata;
    if (patches[i].valid()) source.describe(Service::finish(std::move(patches[i])));
  }
  return sources;
}

Future<Opened> Source::start_to_open(std::uint64_t after) const {
  return service_.start<Opened>(rank_, sync_verb::kOpen, opened_.stamp, after, service_.timeout().count());
}

void Source::finish_opening(Future<Opened> future, std::uint64_t after) try {
  close();
  try {
    opened_ = Service::finish(std::move(future));
  } catch (const UnknownFunctionError&) {
    service_.await_description(rank_);
    opened_ = Service::finish(start_to_open(after));
  }
} catch (const TimeoutError& error) {
  throw TimeoutError(
      fmt::format("no version of {} later than {} came: {}", service_.title(), after, error.what()));
}

std::uint64_t Source::known_version() const noexcept {
  return known_ && known_->stamp.epoch == opened_.stamp.epoch && known_->stamp.number <= opened_.stamp.number
             ? known_->stamp.number
             : 0;
}

void Source::describe(const LayoutPatch& patch) {
  Layout layout = known_version() != 0 ? *known_->layout : Layout();
  require_fit(patch.count <= layout.size() + patch.forms.size());
  layout.resize(patch.count);
  is_new_.resize(patch.count);
  for (const auto& [index, form] : patch.forms) {
    require_fit(index < patch.count && (!form.tied_to || *form.tied_to < index));
    layout[index] = form;
    is_new_[index] = true;
  }
  listing_->layout = std::make_shared<const Layout>(std::move(layout));
  if (!patch.metadata.empty()) listing_->metadata = patch.metadata.front();
}

Listings Source::list(std::vector<Source>& sources, std::vector<Selection> selections) {
  std::vector<Future<Bytes>> futures;
  std::vector<bool> has_base;
  for (std::size_t i = 0; i != sources.size(); ++i) {
    const Source& source = sources[i];
    has_base.push_back(source.known_version() != 0 && source.known_->selection == selections[i]);
    futures.push_back(
        source.start<Bytes>(sync_verb::kList, has_base[i] ? source.known_version() : 0, selections[i]));
  }
  Listings listings;
  for (std::size_t i = 0; i != sources.size(); ++i) {
    Source& source = sources[i];
    Listing& listing = *source.listing_;
    listing.selection = std::move(selections[i]);
    listing.blocks = has_base[i] && listing.layout == source.known_->layout
                         ? source.known_->blocks
                         : std::make_shared<const Blocks>(*listing.layout, listing.selection);
    source.add_digests(as_records<Listed>(Service::finish(std::move(futures[i]))), has_base[i]);
    listings.push_back(source.listing_);
  }
  return listings;
}

void Source::add_digests(const std::vector<Listed>& listed, bool has_base) {
  using enum Listing::Origin::Kind;
  const Blocks& blocks = *listing_->blocks;
  auto next = listed.begin();
  for (std::size_t piece = 0; piece != blocks.pieces(); ++piece) {
    for (std::size_t block = blocks.first_of(piece); block != blocks.end_of(piece); ++block) {
      Listing::Origin origin;
      if (has_base && (is_new_.empty() || !is_new_[blocks[block].tensor])) {
        require_fit(piece < known_->blocks->pieces());
        const std::size_t old = known_->blocks->first_of(piece) + block - blocks.first_of(piece);
        require_fit(old < known_->digests.size());
        origin = {unchanged, 0, known_->digests[old]};
      }
      const bool is_listed = next != listed.end() && next->block == block;
      require_fit(is_listed || origin.kind == unchanged);
      const Digest digest = is_listed ? next->digest : origin.before;
      if (origin.kind == unchanged && digest != origin.before) {
        origin.kind = next->delta_size != 0 ? patched : rewritten;
        origin.delta_size = next->delta_size;
      }
      if (is_listed) ++next;
      listing_->digests.push_back(digest);
      listing_->origins.push_back(origin);
    }
  }
}

// The pull has its own deadline, which each parcel that arrives moves on.
Future<std::vector<Assignment>> Source::start_to_wait() const {
  return service_.with_timeout(kNoTimeout)
      .start<std::vector<Assignment>>(rank_, sync_verb::kNext, opened_.lease, join_);
}

void Source::close() noexcept {
  try {
    if (opened_.lease != 0) start(sync_verb::kClose, has_finished_, seed_, link_rate_);
  } catch (const Error&) {
    // The agent has left, which ends its leases.
  }
  opened_.lease = 0;
}

}  // namespace tensorcall::training
