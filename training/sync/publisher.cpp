#include "training/sync/publisher.h"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <tensorcall/trace_span.h>

#include "training/random.h"

namespace tensorcall::training {
namespace {

// Updates are admitted until this many bytes are on their way, so that memory does not grow with the peers.
constexpr std::uint64_t kUploadWindow = 32 << 20;
// One that is slow, or never comes, keeps the others waiting for only this long.
constexpr Duration kUploadLease = std::chrono::seconds(1);

}  // namespace

std::shared_ptr<Publisher> Publisher::serve(const Service& service, const SyncOptions& options) {
  auto self = std::make_shared<Publisher>(service, options);
  self->pulls_ = PullServer::serve(service);
  self->serve_live(self);
  service.watching().serve(sync_verb::kOpen, [self](Responder<Opened> responder, Stamp held,
                                                    std::uint64_t after, Duration::rep timeout) {
    self->on_open({std::move(responder), ServedCall::current(), held, after, Duration(timeout)});
  });
  service.serve(sync_verb::kOffer, [self](Stamp base, std::uint64_t bytes) {
    return self->on_offer(ServedCall::current().caller(), base, bytes);
  });
  const auto put = [self](Stamp base, const Changes& changes, double weight) {
    return self->on_put(ServedCall::current().caller(), base, changes, weight);
  };
  // So that only one update at a time is expanded.
  service.serve(sync_verb::kPut, put, {.serial = true});
  service.agent().watch_members([weak = std::weak_ptr(self)](const MemberChange& change) {
    if (const auto alive = weak.lock()) alive->on_member_change(change);
  });
  service.serve_description({});
  return self;
}

// Those that read the tensors may wait for a device, so they are ordinary handlers.
void Publisher::serve_live(const std::shared_ptr<Publisher>& self) const {
  service_.internal().serve(sync_verb::kAttach, [self](Stamp stamp) {
    const auto live = self->find_live(stamp);
    return live ? live->add_reader(ServedCall::current().caller()) : std::nullopt;
  });
  service_.internal().serve(sync_verb::kDetach, [self](Stamp stamp, std::uint64_t reader) {
    if (const auto live = self->find_live(stamp)) live->remove_reader(reader);
  });
  service_.serve(sync_verb::kFill, [self](Stamp stamp, std::uint64_t reader, std::size_t slot,
                                          std::size_t capacity, const std::vector<Piece>& pieces) {
    const auto live = self->find_live(stamp);
    return live ? live->fill(reader, slot, capacity, pieces) : std::nullopt;
  });
  service_.serve(sync_verb::kKeep, [self](Stamp stamp) {
    const std::lock_guard turn(self->publishing_);
    if (self->find_live(stamp)) self->copy_live();
  });
}

Publisher::Publisher(Service service, const SyncOptions& options)
    : service_(std::move(service)), options_(options), last_{unique_number(), 0} {}

std::uint64_t Publisher::publish(const std::function<Value(SnapshotBuilder&)>& fill, std::uint64_t number,
                                 bool may_fail) {
  const std::lock_guard turn(publishing_);
  build(fill, next_stamp(number), may_fail);
  return last_.number;
}

std::uint64_t Publisher::begin_live(const TensorDict& model, LiveOptions options) {
  const std::lock_guard turn(publishing_);
  const auto live = std::make_shared<LiveVersion>(service_, next_stamp(options.number), model,
                                                  std::move(options.is_unchanged));
  last_ = live->stamp();
  keeps_live_ = options.keep;
  std::unique_lock lock(mutex_);
  live_ = live;
  last_live_ = last_.number;
  round_.reset();
  changed_.notify_all();
  answer_getters(std::move(lock));
  return last_.number;
}

void Publisher::end_live() {
  // A handler may be copying the tensors, and they must not change under it even after Ctrl-C.
  publishing_.lock_despite_interrupts();
  const std::lock_guard turn(publishing_, std::adopt_lock);
  if (!live_) misuse("{} has no live version", service_.title());
  try {
    if (keeps_live_ || !live_->seal_if_unread()) copy_live();
    live_->require_unchanged();
  } catch (...) {
    close_live();
    throw;
  }
  close_live();
}

void Publisher::drop_live() {
  if (const std::lock_guard lock(mutex_); !live_) return;
  publishing_.lock_despite_interrupts();
  const std::lock_guard turn(publishing_, std::adopt_lock);
  close_live();
}

void Publisher::close_live() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<LiveVersion> live = std::exchange(live_, nullptr);
  lock.unlock();
  if (live) live->close();
}

void Publisher::copy_live() {
  if (latest_ && latest_->stamp == live_->stamp()) return;
  build([&](SnapshotBuilder& builder) { return live_->copy_to(builder); }, live_->stamp(), false);
}

std::shared_ptr<LiveVersion> Publisher::find_live(Stamp stamp) {
  const std::lock_guard lock(mutex_);
  return live_ && live_->stamp() == stamp ? live_ : nullptr;
}

Stamp Publisher::next_stamp(std::uint64_t number) const {
  if (live_) misuse("version {} of {} is still live: end it before the next", last_.number, service_.title());
  if (number != 0 && number <= last_.number)
    misuse("version is {}, but {} has had version {} already", number, service_.title(), last_.number);
  return {last_.epoch, number != 0 ? number : last_.number + 1};
}

void Publisher::build(const std::function<Value(SnapshotBuilder&)>& fill, Stamp stamp, bool may_fail) {
  pulls_->end_lapsed_leases();
  const auto withdraw = [this] {
    const std::lock_guard lock(mutex_);
    latest_ = nullptr;
    round_.reset();
    changed_.notify_all();
  };
  // Only this thread writes `latest_`.
  const std::size_t kept = latest_ ? latest_->bytes / (may_fail ? 4 : 32) : 0;
  SnapshotBuilder builder(latest_, stamp, history_, {options_.compress, pulls_->fastest_link()}, kept,
                          withdraw);
  Value metadata = fill(builder);
  const std::shared_ptr<const Snapshot> next = std::move(builder).finish(std::move(metadata));
  last_ = stamp;
  std::unique_lock lock(mutex_);
  latest_ = next;
  stragglers_.insert(awaited_.begin(), awaited_.end());
  round_.emplace(next, options_.integers);
  changed_.notify_all();
  answer_getters(std::move(lock));
}

RoundResult Publisher::collect(const std::vector<int>& ranks, Duration timeout, int minimum) {
  const Options& group = service_.agent().options();
  for (const int rank : ranks) {
    if (rank < 0 || (!group.elastic && rank >= group.world_size)) misuse("the group has no rank {}", rank);
  }
  if (minimum < 0 || minimum > std::ssize(ranks))
    misuse("minimum is {}, but {} updates are expected", minimum, ranks.size());

  const TraceSpan span(service_.agent(), "collect", TraceSpan::Activity::waiting);
  const Clock::time_point deadline = deadline_after(timeout);
  std::unique_lock lock(mutex_);
  const Stamp stamp = round_ ? round_->stamp() : Stamp();
  std::vector<int> missing;
  bool in_time = true;
  while (true) {
    if (!round_ || round_->stamp() != stamp)
      misuse("{} has no open round: publish opens one", service_.title());
    missing = round_->missing(ranks);
    if (!in_time || service_.those_that_left(missing).size() == missing.size()) break;
    in_time = changed_.wait(lock, deadline);
  }
  awaited_ = missing;
  if (round_->updates() < minimum) {
    const std::string what =
        fmt::format("round {} of {} has {} of the {} updates that it needs, and none from rank {}",
                    stamp.number, service_.title(), round_->updates(), minimum, fmt::join(missing, ", "));
    if (in_time) throw PeerLostError(what + ", which left the group");
    throw TimeoutError(what + " in time");
  }
  Round closed = *std::exchange(round_, std::nullopt);
  changed_.notify_all();
  lock.unlock();
  return std::move(closed).finish(ranks);
}

void Publisher::on_member_change(const MemberChange& change) {
  std::unique_lock lock(mutex_);
  changed_.notify_all();
  const std::shared_ptr<LiveVersion> live = change.kind == MemberChange::Kind::left ? live_ : nullptr;
  lock.unlock();
  if (live) live->remove_readers_on(change.member.rank);
}

void Publisher::on_open(Getter getter) {
  std::unique_lock lock(mutex_);
  getters_.push_back(std::move(getter));
  answer_getters(std::move(lock));
}

void Publisher::answer_getters(std::unique_lock<std::mutex> lock) {
  const std::shared_ptr<const Snapshot> latest =
      latest_ && latest_->stamp.number >= last_live_ ? latest_ : nullptr;
  const bool is_live = live_ != nullptr;
  const Stamp stamp = is_live ? live_->stamp() : latest ? latest->stamp : Stamp();
  const auto must_wait = [&](const Getter& getter) {
    if (getter.call.cancelled()) return false;
    // The number means nothing if it is from before a restart.
    const bool is_stale = getter.held.epoch != 0 && getter.held.epoch != stamp.epoch;
    return stamp.number <= (is_stale ? 0 : getter.after);
  };
  const auto first_due = std::partition(getters_.begin(), getters_.end(), must_wait);
  std::vector<Getter> due(std::make_move_iterator(first_due), std::make_move_iterator(getters_.end()));
  getters_.erase(first_due, getters_.end());
  for (Getter& getter : due) getter.is_straggler = stragglers_.contains(getter.call.caller());
  lock.unlock();
  for (Getter& getter : due) {
    if (getter.call.cancelled()) continue;
    getter.responder.reply({stamp, latest ? pulls_->open(getter.call.caller(), latest, getter.timeout) : 0,
                            latest ? latest->described : 0, options_.compress, getter.is_straggler, is_live});
  }
}

Admission Publisher::on_offer(int rank, Stamp base, std::uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!round_ || base != round_->stamp()) return Admission::late;
  while (!uploads_.empty() && uploads_.front().lapses < Clock::now()) uploads_.pop_front();
  std::uint64_t admitted = 0;
  for (const Upload& upload : uploads_) admitted += upload.bytes;
  if (admitted >= kUploadWindow) return Admission::wait;
  uploads_.push_back({rank, bytes, Clock::now() + kUploadLease});
  return Admission::send;
}

bool Publisher::on_put(int rank, Stamp base, const Changes& changes, double weight) {
  const std::lock_guard lock(mutex_);
  if (const auto own = std::ranges::find(uploads_, rank, &Upload::rank); own != uploads_.end())
    uploads_.erase(own);
  if (!round_ || base != round_->stamp()) return false;
  round_->add(rank, changes, weight);
  changed_.notify_all();
  return true;
}

}  // namespace tensorcall::training
