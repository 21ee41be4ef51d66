#include "training/sync/download.h"

#include <algorithm>
#include <mutex>

#include "training/sync/swarm.h"

namespace tensorcall::training {
namespace {

// Enough parcels to fill a pipeline of relays, within sizes at which a call costs little time and memory.
constexpr std::size_t kParcels = 256;
constexpr std::size_t kLeastParcel = 128 << 10;
constexpr std::size_t kMostParcel = 4 << 20;

// Less than this, in less than a second, says little about a link.
constexpr std::size_t kMeasurable = 4 << 20;

// If so, a relay that no longer has the parcel may send all of its blocks whole.
bool are_mostly_whole(const Listing& listing, std::span<const Need> needs) noexcept {
  std::size_t wanted = 0;
  std::size_t whole = 0;
  for (const Need& need : needs) {
    wanted += need.size;
    whole += listing.size_of(need.block);
  }
  return whole <= 3 * wanted;
}

// Names its bytes, whoever has sent them.
Digest parcel_id(const Listing& listing, std::span<const Need> needs) {
  std::vector<Digest> words;
  for (const Need& need : needs) {
    words.push_back(listing.digests[need.block]);
    words.push_back(need.is_delta ? listing.origins[need.block].before : Digest());
    words.push_back({static_cast<std::uint64_t>(listing.dtype_of(need.block))});
  }
  return digest_of(std::as_bytes(std::span(words)));
}

}  // namespace

// Where the agent's threads leave work for the one that pulls.
class Download::Inbox {
 public:
  using Work = std::vector<std::unique_ptr<detail::Task>>;

  void post(std::unique_ptr<detail::Task> task) {
    const std::lock_guard lock(mutex_);
    work_.push_back(std::move(task));
    posted_.notify_all();
  }
  Work take(Clock::time_point deadline) {
    std::unique_lock lock(mutex_);
    if (work_.empty()) posted_.wait(lock, deadline);
    return std::exchange(work_, {});
  }

  // A task may not throw, so it leaves its error here.
  std::exception_ptr error;

 private:
  std::mutex mutex_;
  Condition posted_;
  Work work_;
};

Download::Download(const Service& service, std::vector<Source>& sources, Relay* relay,
                   std::span<const Need> needs)
    : service_(service), relay_(relay), inbox_(std::make_shared<Inbox>()) {
  for (std::size_t source = 0; source != sources.size(); ++source) {
    const std::span own(std::ranges::lower_bound(needs, source, {}, &Need::source),
                        std::ranges::upper_bound(needs, source, {}, &Need::source));
    if (!own.empty()) cut_into_parcels(sources[source], own);
  }
}

Download::~Download() {
  for (const Future<void>& call : calls_) call.cancel();
}

void Download::cut_into_parcels(Source& source, std::span<const Need> needs) {
  std::size_t total = 0;
  for (const Need& need : needs) total += need.size;
  const std::size_t enough = std::min<std::size_t>(
      relay_ != nullptr ? std::clamp(total / kParcels, kLeastParcel, kMostParcel) : total,
      service_.agent().options().limits.max_message_bytes / 4 + 1);
  Part& part = parts_.emplace_back(Part{&source});
  while (!needs.empty()) {
    std::size_t count = 0;
    for (std::size_t size = 0; count != needs.size() && size < enough; ++count) size += needs[count].size;
    part.parcels.push_back({needs.first(count), parcel_id(source.listing(), needs.first(count))});
    needs = needs.subspan(count);
  }
  part.lacking = part.parcels.size();
}

std::size_t Download::run(const Deliver& deliver) {
  // The publisher keeps no timer, so it learns this way that a transfer is overdue.
  const Duration remind_every = std::min(Swarm::kShortestTimeout / 2, service_.timeout() / 8);
  const Clock::time_point start = Clock::now();
  deliver_ = &deliver;
  deadline_ = deadline_after(service_.timeout());
  for (Part& part : parts_) {
    if (relay_ != nullptr) join(part);
    for (std::size_t parcel = 0; relay_ == nullptr && parcel != part.parcels.size(); ++parcel)
      fetch(part, {parcel});
  }
  while (std::ranges::any_of(parts_, &Part::lacking)) {
    for (const auto& task : inbox_->take(std::min(deadline_, deadline_after(remind_every)))) {
      task->run();
      if (inbox_->error) std::rethrow_exception(inbox_->error);
    }
    std::erase_if(calls_, [](const Future<void>& call) { return call.ready(); });
    const Clock::time_point now = Clock::now();
    for (Part& part : parts_) {
      if (part.lacking == 0) continue;
      if (now >= deadline_)
        throw TimeoutError(fmt::format("no more of {} has come from rank {} for {:g} s", service_.title(),
                                       part.source->rank(),
                                       std::chrono::duration<double>(service_.timeout()).count()));
      if (relay_ != nullptr && now >= part.last_report + remind_every) report(part, std::nullopt, false);
    }
  }
  const double seconds = std::chrono::duration<double>(Clock::now() - start).count();
  const double rate = bytes_ >= kMeasurable || seconds >= 1 ? static_cast<double>(bytes_) / seconds : 0;
  for (const Part& part : parts_) part.source->finish(rate);
  return bytes_;
}

template <class Result, class Handle>
void Download::on_end(Future<Result> call, Handle handle) {
  calls_.push_back(call.then([inbox = inbox_, handle](Future<Result> ended) {
    inbox->post(detail::make_task([inbox = inbox.get(), handle, ended = std::move(ended)]() mutable {
      try {
        handle(std::move(ended));
      } catch (...) {
        inbox->error = std::current_exception();
      }
    }));
  }));
}

void Download::join(Part& part) {
  std::vector<Swarm::ParcelId> ids(part.parcels.size());
  std::ranges::transform(part.parcels, ids.begin(), [](const Order& parcel) { return parcel.id.low; });
  const bool is_whole = std::ranges::all_of(part.parcels, [&](const Order& parcel) {
    return are_mostly_whole(part.source->listing(), parcel.needs);
  });
  part.last_report = Clock::now();
  await_assignments(
      part, part.source->start<std::vector<Assignment>>(sync_verb::kJoin, part.source->begin_join(),
                                                        relay_->id(service_), is_whole, as_bytes(ids)));
}

void Download::await_assignments(Part& part, Future<std::vector<Assignment>> call) {
  on_end(std::move(call), [this, &part](Future<std::vector<Assignment>> ended) {
    if (part.lacking == 0) return;
    for (const Assignment& assignment : Service::finish(std::move(ended))) fetch(part, assignment);
    await_assignments(part, part.source->start_to_wait());
  });
}

void Download::fetch(Part& part, const Assignment& assignment) {
  if (assignment.parcel >= part.parcels.size())
    throw SerializationError("the publisher named an unknown parcel");
  const Order& parcel = part.parcels[assignment.parcel];
  if (assignment.holder.relay == 0) {
    std::vector<Wanted> wanted;
    for (const Need& need : parcel.needs)
      wanted.push_back({static_cast<std::uint32_t>(need.block), static_cast<std::uint32_t>(need.is_delta)});
    return on_end(part.source->start<PackedParcel>(sync_verb::kRead, as_bytes(wanted)),
                  [this, &part, assignment](Future<PackedParcel> ended) {
                    if (part.lacking != 0)
                      on_parcel(part, assignment, unpack_parcel(Service::finish(std::move(ended))));
                  });
  }
  std::vector<Digest> blocks;
  if (const Listing& listing = part.source->listing(); are_mostly_whole(listing, parcel.needs)) {
    for (const Need& need : parcel.needs) blocks.push_back(listing.digests[need.block]);
  }
  try {
    on_end(Relay::ask(service_, assignment.holder, parcel.id, blocks),
           [this, &part, assignment](Future<PackedParcel> ended) {
             Parcel relayed;
             try {
               relayed = unpack_parcel(ended.get());
             } catch (const Error&) {
               // Whatever is wrong with that receiver, the publisher will name another.
             }
             relayed.empty() ? report(part, assignment, false)
                             : on_parcel(part, assignment, std::move(relayed));
           });
  } catch (const UsageError&) {
    report(part, assignment, false);  // It has joined so lately that this rank has not heard of it.
  }
}

void Download::on_parcel(Part& part, const Assignment& assignment, Parcel blocks) {
  Order& parcel = part.parcels[assignment.parcel];
  if (blocks.size() != parcel.needs.size())
    throw SerializationError("a parcel of the model arrived malformed");
  const bool is_first = !std::exchange(parcel.has_arrived, true);
  if (relay_ != nullptr) {
    if (is_first) relay_->keep(parcel.id, blocks);
    report(part, assignment, true);
  }
  if (!is_first) return;
  for (const EncodedBlock& block : blocks) bytes_ += block.bytes.size();
  (*deliver_)(parcel.needs, std::move(blocks));
  --part.lacking;
  deadline_ = deadline_after(service_.timeout());
}

void Download::report(Part& part, const std::optional<Assignment>& assignment, bool has_arrived) {
  part.last_report = Clock::now();
  part.source->start(sync_verb::kReport, part.source->join(), assignment, has_arrived);
}

}  // namespace tensorcall::training
