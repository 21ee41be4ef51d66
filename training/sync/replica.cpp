#include "training/sync/replica.h"

#include <algorithm>

#include "training/sync/live_pull.h"
#include "training/sync/overlap.h"

namespace tensorcall::training {
namespace {

using Contents = PullTarget::Contents;

// A smaller model costs its publisher too little to be worth the calls that relaying takes.
constexpr std::size_t kRelayedFrom = 4 << 20;

// So much is fetched before any of it is written, and a failure then leaves the old version.
std::size_t staging_limit(const PullTarget& destination) noexcept {
  return std::max<std::size_t>(destination.bytes() / 5, 4 << 20);
}

// The bytes of parcels that a receiver keeps for others while it writes them to its model.
std::size_t relay_window(std::size_t model_bytes, bool has_addresses, const Source& source) {
  // Without addresses, parcels are all that others can have from here.
  if (!has_addresses) return std::min<std::size_t>(model_bytes / 8, 256 << 20);
  // Shared memory grows by that much on each link, for both of its sides.
  return std::min<std::size_t>(model_bytes / (source.is_on_this_machine() ? 256 : 8), 16 << 20);
}

std::size_t size_of(std::span<const Need> needs) noexcept {
  std::size_t size = 0;
  for (const Need& need : needs) size += need.size;
  return size;
}

Layout writable_layout(const TensorDict& model) {
  Layout layout = layout_of(model);
  if (const std::optional<std::size_t> index = find_overlap(model, layout))
    misuse("{} cannot be written in place, since it overlaps itself or another tensor",
           layout[*index].title(*index));
  return layout;
}

bool is_everything(const Layout& layout, const PullOptions& options) noexcept {
  return options.strict &&
         std::ranges::none_of(layout, [](const Form& form) { return form.slice.has_value(); });
}

template <class Work>
void saying_if_torn(const bool& has_written, Work work) {
  const auto extended = [&]<class ErrorType>(const ErrorType& error) {
    constexpr std::string_view kTorn = ". The model now holds parts of two versions, and needs another pull";
    const bool must_say = has_written && !std::string_view(error.what()).ends_with(kTorn);
    return ErrorType(fmt::format("{}{}", error.what(), must_say ? kTorn : ""), error.may_have_run());
  };
  try {
    work();
  } catch (const TimeoutError& error) {
    throw extended(error);
  } catch (const PeerLostError& error) {
    throw extended(error);
  } catch (const CancelledError& error) {
    throw extended(error);
  } catch (const SerializationError& error) {
    throw extended(error);
  } catch (const UsageError& error) {
    throw extended(error);
  } catch (const Error& error) {
    throw extended(error);
  }
}

}  // namespace

Version Replica::pull(const PullOptions& options) {
  std::unique_lock<CallMutex> turn;
  const std::uint64_t number = pull_copy(options, {}, turn).front()->stamp.number;
  return {number, copy_->clone(0, copy_->layout().size())};
}

std::uint64_t Replica::pull_into(const TensorDict& model, const PullOptions& options) {
  const Layout layout = writable_layout(model);
  std::unique_lock<CallMutex> turn;
  Pull pull = open_in_turn(options, turn, !keeps_copy_);
  return std::ranges::all_of(pull.sources, &Source::is_attached)
             ? read_live(pull, model, layout, options)
             : download_into(pull, model, layout, options);
}

std::uint64_t Replica::read_live(Pull& pull, const TensorDict& model, const Layout& layout,
                                 const PullOptions& options) {
  const Plan plan(pull.catalog, layout, options.strict);
  std::uint64_t number = pull.number();
  bool has_written = false;
  saying_if_torn(has_written, [&] {
    const Limits& limits = service_.agent().options().limits;
    if (!pull_live(pull.sources, plan, model, limits, [&] { has_written = is_torn_ = true; })) {
      // This pull is still attached, so the publishers do not end the version without copying it.
      Pull rest = open({number - 1, options.timeout});
      number = download_into(rest, model, layout, options);
      return;
    }
    is_torn_ = false;
    hold(Source::detach(pull.sources));
    copy_.reset();
    copy_of_.clear();
  });
  return number;
}

std::uint64_t Replica::download_into(Pull& pull, const TensorDict& model, const Layout& layout,
                                     const PullOptions& options) {
  const Plan plan(pull.catalog, layout, options.strict);
  const Listings listings = Source::list(pull.sources, plan.selections());
  PullTarget destination(model, listings, plan.landings(listings));
  if (pull.sources.front().opened().compresses) keeps_copy_ = true;
  if (is_everything(layout, options) && (keeps_copy_ || copy_)) {
    update_copy(pull, pull.catalog.layout(), listings, &destination);
    tearing([&] { destination.copy_from(copy_->destination()); });
    if (keeps_copy_) return pull.number();
    destination.hand_to(*relay_);
  } else {
    update(pull, destination, likely_contents(), true);
    hold(listings);
  }
  copy_.reset();
  copy_of_.clear();
  return pull.number();
}

Fetched Replica::prefetch(const TensorDict& model, const PullOptions& options) {
  const Layout layout = writable_layout(model);
  Pull pull = open(options);
  const Plan plan(pull.catalog, layout, options.strict);
  Fetched fetched{
      .listings = Source::list(pull.sources, plan.selections()), .options = options, .after = known()};
  PullTarget destination(model, fetched.listings, plan.landings(fetched.listings));
  const std::span needs = destination.needs(likely_contents());
  Relay* const relay = relay_for(destination.bytes(), needs);
  fetched.relayed = {nullptr, [relay = relay_, limit = staging_limit(destination)](void* /*nothing*/) {
                       relay->drop_pending();
                       relay->drop_whole_blocks();
                       relay->keep_at_most(limit);
                     }};
  fetched.bytes =
      Download(pull.service, pull.sources, relay, needs).run([&](std::span<const Need> own, Parcel parcel) {
        for (std::size_t i = 0; i != own.size(); ++i)
          fetched.blocks.emplace(std::pair(own[i].source, own[i].block), std::move(parcel[i]));
      });
  offer_to_relay(pull, destination, fetched.blocks);
  return fetched;
}

std::uint64_t Replica::apply(Fetched fetched, const TensorDict& model) {
  if (try_to_apply(fetched, model)) return fetched.listings.front()->stamp.number;
  fetched.blocks.clear();
  fetched.relayed.reset();
  fetched.options.after = 0;
  return pull_into(model, fetched.options);
}

// The model is read again, since anything may have become of it.
bool Replica::try_to_apply(const Fetched& fetched, const TensorDict& model) {
  const Layout layout = writable_layout(model);
  std::vector<const Listing*> listings(fetched.listings.size());
  std::ranges::transform(fetched.listings, listings.begin(),
                         [](const auto& listing) { return listing.get(); });
  Catalog catalog(listings);
  const Plan plan(catalog, layout, fetched.options.strict);
  if (!std::ranges::equal(plan.selections(), listings, {}, {}, &Listing::selection)) return false;
  PullTarget destination(model, fetched.listings, plan.landings(fetched.listings));

  const std::unique_lock turn = take_turn(fetched.options);
  // After another pull, it might take the model back.
  if (const Listings held = known(); held != fetched.after) {
    const auto is_not_later = [](const auto& own, const auto& other) {
      return own->stamp.epoch == other->stamp.epoch && own->stamp.number <= other->stamp.number;
    };
    if (!std::ranges::equal(held, fetched.listings, is_not_later)) return false;
  }
  const std::span needs = destination.needs(likely_contents());
  std::vector<EncodedBlock> data;
  for (const Need& need : needs) {
    const auto found = fetched.blocks.find({need.source, need.block});
    if (found == fetched.blocks.end() || (found->second.encoding != Encoding::plain && !need.is_delta))
      return false;
    data.push_back(found->second);
  }
  tearing([&] { destination.write(needs, data); });
  hold(fetched.listings);
  if (keeps_copy_ && is_everything(layout, fetched.options)) {
    make_copy(catalog, catalog.layout(), fetched.listings);
    if (copy_->destination().copy_from(destination)) copy_of_ = fetched.listings;
  }
  destination.hand_to(*relay_);
  return true;
}

Replica::Pull Replica::open(const PullOptions& options, bool may_read_live) {
  const Service service = options.timeout ? service_.with_timeout(*options.timeout) : service_;
  std::vector<Source> sources = Source::open(service, publishers_, known(), options.after, may_read_live);
  if (sources.front().opened().follows_missed_round) has_missed_a_round_ = true;
  std::vector<const Listing*> listings(sources.size());
  std::ranges::transform(sources, listings.begin(), [](const Source& source) { return &source.listing(); });
  return {service, std::move(sources), Catalog(std::move(listings))};
}

// The wait for a version holds up nobody. If another thread has pulled meanwhile, that version may be old.
Replica::Pull Replica::open_in_turn(const PullOptions& options, std::unique_lock<CallMutex>& turn,
                                    bool may_read_live) {
  const Listings before = known();
  Pull pull = open(options, may_read_live);
  turn = take_turn(options);
  if (known() == before) return pull;
  return open({0, options.timeout}, may_read_live);
}

Listings Replica::pull_copy(const PullOptions& options, const ChooseRegion& choose,
                            std::unique_lock<CallMutex>& turn) {
  Pull pull = open_in_turn(options, turn);
  const Layout layout = pull.catalog.layout(choose);
  Listings listings = Source::list(pull.sources, Plan(pull.catalog, layout, false).selections());
  update_copy(pull, layout, listings, nullptr);
  return listings;
}

std::pair<Layout, Listings> Replica::pull_copy(const PullOptions& options, const ChooseRegion& choose) {
  std::unique_lock<CallMutex> turn;
  Listings listings = pull_copy(options, choose, turn);
  return {copy_->layout(), std::move(listings)};
}

TensorDict Replica::clone_copy(const Layout& layout, const Listings& listings, std::size_t first,
                               std::size_t end) {
  const std::unique_lock turn = take_turn({});
  if (!std::ranges::equal(copy_of_, listings, {}, &Listing::stamp, &Listing::stamp) ||
      copy_->layout() != layout)
    misuse("another pull has replaced the version of {} that this one was reading", service_.title());
  return copy_->clone(first, end);
}

void Replica::make_copy(Catalog& catalog, const Layout& layout, const Listings& listings) {
  copy_of_.clear();
  copy_ = std::make_unique<OwnCopy>(catalog, layout, listings,
                                    Plan(catalog, layout, false).landings(listings), copy_.get());
}

// `seed` is a model that may hold much of the version already.
void Replica::update_copy(Pull& pull, const Layout& layout, const Listings& listings, PullTarget* seed) {
  const bool is_seeded = !copy_ && seed != nullptr && !known().empty();
  const Contents contents = copy_ || is_seeded ? Contents::anything : Contents::nothing;
  make_copy(pull.catalog, layout, listings);
  if (is_seeded) copy_->destination().copy_from(*seed);
  update(pull, copy_->destination(), contents, false);
  copy_of_ = listings;
  hold(listings);
}

void Replica::update(Pull& pull, PullTarget& destination, Contents contents, bool is_users) {
  const std::span needs = destination.needs(contents);
  const auto writing = [&](auto write) { is_users ? tearing(write) : write(); };
  Download download(pull.service, pull.sources, relay_for(destination.bytes(), needs), needs);
  if (size_of(needs) <= staging_limit(destination)) {
    std::vector<EncodedBlock> data(needs.size());
    download.run([&](std::span<const Need> own, Parcel parcel) {
      std::ranges::move(parcel, data.begin() + (own.data() - needs.data()));
    });
    writing([&] { destination.write(needs, data); });
  } else {
    const bool has_addresses = relay_->set_addresses(destination.addresses());
    const std::size_t window = relay_window(destination.bytes(), has_addresses, pull.sources.front());
    bool has_written = false;
    saying_if_torn(has_written, [&] {
      download.run([&](std::span<const Need> own, const Parcel& parcel) {
        if (is_users) has_written = is_torn_ = true;
        destination.write(own, parcel);
        relay_->keep_at_most(window);
      });
    });
    if (is_users) is_torn_ = false;
  }
  offer_to_relay(pull, destination);
  relay_->drop_whole_blocks();
}

void Replica::fill(Pull& pull, PullTarget& bucket, std::size_t model_bytes, std::size_t window) {
  const std::span needs = bucket.needs(Contents::nothing);
  Download(pull.service, pull.sources, model_bytes >= kRelayedFrom ? relay_.get() : nullptr, needs)
      .run([&](std::span<const Need> own, const Parcel& parcel) {
        bucket.write(own, parcel);
        relay_->keep_at_most(window);
      });
}

Relay* Replica::relay_for(std::size_t model_bytes, std::span<const Need> needs) {
  if (needs.empty()) return nullptr;
  relay_->keep_at_most(0);
  return model_bytes >= kRelayedFrom && size_of(needs) >= kRelayedFrom / 32 ? relay_.get() : nullptr;
}

void Replica::offer_to_relay(Pull& pull, const PullTarget& destination, const FetchedBlocks& pending) {
  if (destination.bytes() < kRelayedFrom || !destination.hand_to(*relay_, pending)) return;
  for (Source& source : pull.sources) source.offer_to_relay(relay_->id(service_));
}

template <class Write>
void Replica::tearing(Write write) {
  is_torn_ = true;
  saying_if_torn(true, write);
  is_torn_ = false;
}

Contents Replica::likely_contents() {
  return is_torn_ ? Contents::anything : known().empty() ? Contents::nothing : Contents::last_version;
}

std::unique_lock<CallMutex> Replica::take_turn(const PullOptions& options) {
  if (!turn_.try_lock_for(options.timeout.value_or(service_.timeout())))
    throw TimeoutError(fmt::format("another thread's pull of {} has not ended in time", service_.title()));
  return {turn_, std::adopt_lock};
}

Listings Replica::known() {
  const std::lock_guard lock(mutex_);
  return held_;
}

void Replica::hold(Listings listings) {
  const std::lock_guard lock(mutex_);
  held_ = std::move(listings);
}

}  // namespace tensorcall::training
