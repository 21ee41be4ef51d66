#include "training/sync/source.h"

#include <algorithm>

#include <fmt/format.h>

namespace tensorcall::training {
namespace {

void require_fit(bool holds) {
  if (!holds) throw SerializationError("the publisher's model does not fit the version that it was sent for");
}

// A delta costs a hash of the receiver's block, and a write for each byte that has changed. Shared memory
// brings the whole block in less time than that, unless the delta takes at most this share of it.
constexpr double kDensestOverSharedMemory = 0.2;

// The same service, whose calls end at the deadline.
Service until(Clock::time_point deadline, const Service& service) {
  using std::chrono::milliseconds;
  if (deadline == Clock::time_point::max()) return service;
  return service.with_timeout(
      std::max(std::chrono::ceil<milliseconds>(deadline - Clock::now()), milliseconds(1)));
}

}  // namespace

Source::Source(const Service& service, int rank, std::shared_ptr<const Listing> known)
    : ordinary_(service), service_(service.internal()), rank_(rank), known_(std::move(known)) {
  if (known_) opened_.stamp = known_->stamp;
}

Source::Source(Source&& other) noexcept
    : ordinary_(other.ordinary_),
      service_(other.service_),
      rank_(other.rank_),
      known_(other.known_),
      opened_(std::exchange(other.opened_, {})),
      listing_(std::move(other.listing_)),
      is_new_(std::move(other.is_new_)),
      join_(other.join_),
      has_finished_(other.has_finished_),
      seed_(other.seed_),
      link_rate_(other.link_rate_),
      reader_(std::exchange(other.reader_, 0)),
      live_devices_(std::move(other.live_devices_)) {}

std::vector<Source> Source::open(const Service& service, const std::vector<int>& ranks, const Listings& known,
                                 std::uint64_t after, bool may_read_live) {
  std::vector<Source> sources;
  std::vector<Source*> unopened;
  sources.reserve(ranks.size());
  for (std::size_t i = 0; i != ranks.size(); ++i)
    unopened.push_back(&sources.emplace_back(Source(service, ranks[i], known.empty() ? nullptr : known[i])));
  agree(sources, unopened, after);
  if (may_read_live && attach(sources)) return sources;

  // A live version has no lease until its publisher has copied it.
  while (true) {
    unopened.clear();
    std::vector<Future<void>> copies;
    for (Source& source : sources) {
      if (source.opened_.lease != 0) continue;
      unopened.push_back(&source);
      copies.push_back(service.start(source.rank_, sync_verb::kKeep, source.opened_.stamp));
    }
    if (unopened.empty()) break;
    for (Future<void>& copy : copies) Service::finish(std::move(copy));
    agree(sources, unopened, sources.front().opened_.stamp.number - 1);
  }
  describe(sources);
  return sources;
}

// Opens those that are behind, and then any that have an earlier version than another, until none has.
void Source::agree(std::vector<Source>& sources, std::vector<Source*> behind, std::uint64_t after) {
  const Service& service = sources.front().service_;
  const Clock::time_point deadline = deadline_after(service.timeout());
  while (true) {
    try {
      for (const Source* source : behind) until(deadline, service).await_member(source->rank_);
      std::vector<Future<Opened>> futures(behind.size());
      std::ranges::transform(behind, futures.begin(),
                             [&](Source* source) { return source->start_to_open(after, deadline); });
      for (std::size_t i = 0; i != behind.size(); ++i)
        behind[i]->finish_opening(std::move(futures[i]), after, deadline);
    } catch (const TimeoutError& error) {
      throw TimeoutError(
          fmt::format("no version of {} later than {} came: {}", service.title(), after, error.what()));
    }
    std::uint64_t latest = 0;
    for (const Source& source : sources) latest = std::max(latest, source.opened_.stamp.number);
    behind.clear();
    for (Source& source : sources) {
      if (source.opened_.stamp.number != latest) behind.push_back(&source);
    }
    if (behind.empty()) return;
    if (Clock::now() >= deadline)
      throw TimeoutError(
          fmt::format("the publishers of {} have not had the same version in time: rank {} has {}, "
                      "and another has {}",
                      service.title(), behind[0]->rank_, behind[0]->opened_.stamp.number, latest));
    after = latest - 1;
  }
}

Future<Opened> Source::start_to_open(std::uint64_t after, Clock::time_point deadline) const {
  return until(deadline, service_.watching())
      .start<Opened>(rank_, sync_verb::kOpen, opened_.stamp, after, service_.timeout().count());
}

void Source::finish_opening(Future<Opened> future, std::uint64_t after, Clock::time_point deadline) {
  close();
  try {
    opened_ = Service::finish(std::move(future));
  } catch (const UnknownFunctionError&) {
    until(deadline, service_).await_description(rank_);
    opened_ = Service::finish(start_to_open(after, deadline));
  }
}

bool Source::is_on_this_machine() const {
  const std::string transport = service_.agent().stats(rank_).transport;
  return transport == "shm" || transport == "self";
}

bool Source::attach(std::vector<Source>& sources) {
  const auto can_attach = [](const Source& each) {
    return each.opened_.is_live && each.is_on_this_machine();
  };
  if (!std::ranges::all_of(sources, can_attach)) return false;
  std::vector<Future<std::optional<LiveLayout>>> futures(sources.size());
  std::ranges::transform(sources, futures.begin(), [](const Source& each) {
    return each.service_.start<std::optional<LiveLayout>>(each.rank_, sync_verb::kAttach, each.opened_.stamp);
  });
  for (std::size_t i = 0; i != sources.size(); ++i) {
    std::optional<LiveLayout> live = Service::finish(std::move(futures[i]));
    if (!live) continue;
    Source& source = sources[i];
    for (std::size_t tensor = 0; tensor != live->layout.size(); ++tensor)
      require_fit(!live->layout[tensor].tied_to || *live->layout[tensor].tied_to < tensor);
    require_fit(live->devices.size() == live->layout.size());
    source.reader_ = live->reader;
    source.live_devices_ = std::move(live->devices);
    *source.listing_ = {source.opened_.stamp, std::make_shared<const Layout>(std::move(live->layout)),
                        std::move(live->metadata)};
  }
  return std::ranges::all_of(sources, &Source::is_attached);
}

Future<std::optional<Tensor>> Source::start_to_fill(std::size_t slot, std::size_t capacity,
                                                    const std::vector<Piece>& pieces) const {
  return ordinary_.start<std::optional<Tensor>>(rank_, sync_verb::kFill, opened_.stamp, reader_, slot,
                                                capacity, pieces);
}

Listings Source::detach(std::vector<Source>& sources) {
  Listings listings;
  for (Source& source : sources) {
    listings.push_back(source.listing_);
    try {
      source.service_.call(source.rank_, sync_verb::kDetach, source.opened_.stamp,
                           std::exchange(source.reader_, 0));
    } catch (const Error&) {
      // The model is whole, whatever has become of its publisher.
    }
  }
  return listings;
}

void Source::describe(std::vector<Source>& sources) {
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
}

std::uint64_t Source::known_version() const noexcept {
  return known_ && known_->is_listed() && known_->stamp.epoch == opened_.stamp.epoch &&
                 known_->stamp.number <= opened_.stamp.number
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
  const bool is_link_fast = is_on_this_machine() && !opened_.compresses;
  const auto is_worth_applying = [&](const Listed& change) {
    const auto whole = static_cast<double>(listing_->size_of(change.block));
    return change.delta_size != 0 && (!is_link_fast || change.delta_size <= kDensestOverSharedMemory * whole);
  };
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
        origin.kind = is_worth_applying(*next) ? patched : rewritten;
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
    if (is_attached()) service_.start(rank_, sync_verb::kDetach, opened_.stamp, reader_);
  } catch (const Error&) {
    // The agent has left, which ends its leases.
  }
  opened_.lease = reader_ = 0;
}

}  // namespace tensorcall::training
