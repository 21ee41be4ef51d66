#include "training/sync/pull_server.h"

#include <algorithm>

#include "training/random.h"

namespace tensorcall::training {
namespace {

// An event may be of use to any waiting receiver, but its cost must not grow with them. Each asks again.
constexpr std::size_t kTriedForEachEvent = 8;

// Never 0.
std::uint64_t name_of(const Selection& selection) {
  std::vector<std::int64_t> numbers;
  for (const auto& [tensor, box] : selection.value_or(std::vector<Piece>())) {
    numbers.push_back(static_cast<std::int64_t>(tensor));
    numbers.insert(numbers.end(), box.start.begin(), box.start.end());
    numbers.insert(numbers.end(), box.extent.begin(), box.extent.end());
  }
  return digest_of(std::as_bytes(std::span(numbers))).low | 1;
}

}  // namespace

std::shared_ptr<PullServer> PullServer::serve(const Service& service) {
  auto self = std::make_shared<PullServer>();
  // So that a restarted publisher knows none of the old leases.
  self->last_lease_ = unique_number();
  const Service own = service.internal();
  const auto serve = [&]<class Result, class... Args>(std::string_view verb,
                                                      Result (PullServer::*method)(Args...)) {
    own.serve(verb, [self, method](Args... args) { return (*self.*method)(std::forward<Args>(args)...); });
  };
  serve(sync_verb::kLayout, &PullServer::on_layout);
  serve(sync_verb::kList, &PullServer::on_list);
  serve(sync_verb::kJoin, &PullServer::on_join);
  serve(sync_verb::kNext, &PullServer::on_next);
  serve(sync_verb::kReport, &PullServer::on_report);
  serve(sync_verb::kClose, &PullServer::on_close);
  // A Responder sends the chunks as they are, where a result that others hold would be copied.
  own.serve(sync_verb::kRead,
            [self](Responder<PackedParcel> responder, std::uint64_t id, const Bytes& wanted) {
              responder.reply(pack_parcel(self->on_read(id, wanted)));
            });
  service.agent().watch_members([weak = std::weak_ptr(self)](const MemberChange& change) {
    const auto alive = weak.lock();
    if (alive && change.kind == MemberChange::Kind::left) alive->on_left(change.member.rank);
  });
  return self;
}

std::uint64_t PullServer::open(int rank, std::shared_ptr<const Snapshot> version, Duration timeout) {
  const std::lock_guard lock(mutex_);
  if (version->stamp.number > swarms_version_) {
    swarms_version_ = version->stamp.number;
    swarm_ = std::make_shared<Swarm>();
  }
  auto swarm = version->stamp.number == swarms_version_ ? swarm_ : std::make_shared<Swarm>();
  leases_.emplace(++last_lease_,
                  Lease{rank, std::move(version), std::move(swarm), timeout, deadline_after(timeout)});
  return last_lease_;
}

void PullServer::end_lapsed_leases() {
  end_leases(Lock(mutex_), [now = Clock::now()](const auto& each) { return each.second.lapses < now; });
}

double PullServer::fastest_link() {
  const std::lock_guard lock(mutex_);
  double fastest = 0;
  for (const auto& [rank, rate] : link_rates_) fastest = std::max(fastest, rate);
  return fastest;
}

PullServer::Lease& PullServer::renew(std::uint64_t id) {
  const auto found = leases_.find(id);
  if (found == leases_.end())
    throw TimeoutError("the publisher has been restarted, or has moved on while this pull was silent");
  found->second.lapses = deadline_after(found->second.timeout);
  return found->second;
}

LayoutPatch PullServer::on_layout(std::uint64_t id, std::uint64_t base) {
  Lock lock(mutex_);
  const std::shared_ptr<const Snapshot> version = renew(id).version;
  lock.unlock();
  return version->layout_since(base);
}

Bytes PullServer::on_list(std::uint64_t id, std::uint64_t base, const Selection& selection) {
  Lock lock(mutex_);
  const std::shared_ptr<const Snapshot> version = renew(id).version;
  lock.unlock();
  const auto blocks = std::make_shared<const Blocks>(version->layout, selection);
  Bytes listed = as_bytes(version->list(*blocks, base));
  const std::uint64_t name = name_of(selection);
  lock.lock();
  Lease& lease = renew(id);
  lease.blocks = blocks;
  lease.base = base;
  lease.selection = name;
  return listed;
}

Parcel PullServer::on_read(std::uint64_t id, const Bytes& wanted) {
  Lock lock(mutex_);
  const Lease& lease = renew(id);
  const auto [version, blocks, base] = std::tuple(lease.version, lease.blocks, lease.base);
  lock.unlock();
  SparseEncoder encoder;
  Parcel parcel;
  for (const auto [block, is_delta] : as_records<Wanted>(wanted)) {
    if (!blocks || block >= blocks->size()) throw SerializationError("a receiver asked for an unknown block");
    parcel.push_back(version->read((*blocks)[block], is_delta != 0 ? base : 0, encoder));
  }
  return parcel;
}

void PullServer::on_join(Responder<Assignments> responder, std::uint64_t id, std::uint64_t join,
                         std::uint64_t relay, bool wants_whole_blocks, const Bytes& parcels) {
  Lock lock(mutex_);
  Lease& lease = renew(id);
  lease.join = join;
  lease.swarm->finish(id);
  lease.swarm->join(id, {lease.rank, relay}, wants_whole_blocks ? lease.selection : 0,
                    as_records<Swarm::ParcelId>(parcels), lease.timeout);
  await_work(std::move(lock), id, std::move(responder));
}

void PullServer::on_next(Responder<Assignments> responder, std::uint64_t id, std::uint64_t join) {
  Lock lock(mutex_);
  if (renew(id).join == join) return await_work(std::move(lock), id, std::move(responder));
  lock.unlock();
  responder.reply({});
}

void PullServer::await_work(Lock lock, std::uint64_t id, Responder<Assignments> responder) {
  auto earlier = std::exchange(leases_.at(id).waiting, std::move(responder));
  answer_waiting(std::move(lock), id);
  if (earlier) earlier->reply({});
}

void PullServer::on_report(std::uint64_t id, std::uint64_t join, const std::optional<Assignment>& assignment,
                           bool has_arrived) {
  Lock lock(mutex_);
  // It may have been overtaken by the end of its pull.
  if (!leases_.contains(id)) return;
  const Lease& lease = renew(id);
  if (assignment && lease.join == join) lease.swarm->report(id, *assignment, has_arrived, Clock::now());
  answer_waiting(std::move(lock), id);
}

void PullServer::on_close(std::uint64_t id, bool has_finished, std::uint64_t seed, double link_rate) {
  Lock lock(mutex_);
  const auto found = leases_.find(id);
  if (found == leases_.end()) return;
  const Lease& lease = found->second;
  if (has_finished) lease.swarm->finish(id);
  if (seed != 0) lease.swarm->add_seed(lease.selection, {lease.rank, seed});
  if (link_rate > 0) link_rates_[lease.rank] = link_rate;
  end_leases(std::move(lock), [id](const auto& each) { return each.first == id; });
}

void PullServer::on_left(int rank) {
  Lock lock(mutex_);
  link_rates_.erase(rank);
  if (swarm_) swarm_->forget(rank);
  end_leases(std::move(lock), [rank](const auto& each) { return each.second.rank == rank; });
}

template <class Choose>
void PullServer::end_leases(Lock lock, Choose choose) {
  std::vector<Lease> ended;
  for (auto each = leases_.begin(); each != leases_.end();) {
    if (!choose(*each)) {
      ++each;
      continue;
    }
    each->second.swarm->leave(each->first);
    ended.push_back(std::move(leases_.extract(each++).mapped()));
  }
  answer_waiting(std::move(lock), 0);
  for (Lease& lease : ended) {
    if (lease.waiting) lease.waiting->reply({});
  }
}

void PullServer::answer_waiting(Lock lock, std::uint64_t first) {
  std::vector<std::pair<Responder<Assignments>, Assignments>> due;
  const auto try_to_answer = [&](auto found) {
    if (found == leases_.end() || !found->second.waiting) return;
    Assignments next = found->second.swarm->assign(found->first, Clock::now());
    if (!next.empty()) due.emplace_back(*std::exchange(found->second.waiting, std::nullopt), std::move(next));
  };
  try_to_answer(leases_.find(first));
  for (std::size_t i = 0; i != std::min(leases_.size(), kTriedForEachEvent); ++i) {
    auto next = leases_.upper_bound(last_tried_);
    if (next == leases_.end()) next = leases_.begin();
    last_tried_ = next->first;
    if (last_tried_ != first) try_to_answer(next);
  }
  lock.unlock();
  for (auto& [responder, assignments] : due) responder.reply(std::move(assignments));
}

}  // namespace tensorcall::training
