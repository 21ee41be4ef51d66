#include "rpc/references/references.h"

#include <algorithm>

#include "rpc/waits/marks.h"

namespace tensorcall::rpc {

class References::Handle final : public detail::ReferenceBody {
 public:
  Handle(std::shared_ptr<References> references, const ReferenceId& id, int owner_rank) noexcept
      : ReferenceBody(id, owner_rank), references(std::move(references)) {}
  ~Handle() override { references->release(id); }

  const std::shared_ptr<References> references;
};

// Runs `work` under the lock unless this is closed, and returns whether it did. Then posts what follows from
// it.
template <class Change>
bool References::change(Change work) {
  if (lineage_.forked()) return false;
  std::unique_lock lock(mutex_);
  if (is_closed_) return false;
  work();
  auto [due, freed] = std::exchange(owned_.effects, {});
  const HolderTable::Effects for_others = std::exchange(held_.effects, {});
  lock.unlock();
  for (auto& task : due) task->only_posts_others() ? task->run() : network_->post(std::move(task));
  if (std::ranges::any_of(freed, [](const Value& value) { return value.kind() >= Value::Kind::text; }))
    network_->post(detail::make_task([values = std::move(freed)]() mutable { values.clear(); }));
  for (const std::uint64_t owner : for_others.due)
    network_->post_urgent(detail::make_task([self = shared_from_this(), owner] { self->flush(owner); }));
  return true;
}

References::Maker::Maker(std::shared_ptr<References> references, const ReferenceId& id, std::string function)
    : references_(std::move(references)), id_(id), function_(std::move(function)) {
  references_->change([&] { references_->owned_.retain(id_, OwnerTable::Use::maker); });
}

References::Maker::~Maker() {
  references_->change([&] { references_->owned_.release(id_, OwnerTable::Use::maker); });
}

void References::Maker::keep(Value value) const {
  references_->change([&] { references_->owned_.settle(id_, {std::move(value)}); });
}

void References::Maker::fail(Failure failure) const {
  if (failure.maker.empty()) failure.maker = function_;
  references_->report(id_, std::move(failure));
}

References::References(std::uint64_t incarnation, int timeout_ticks, std::unique_ptr<Network> network)
    : self_(incarnation),
      timeout_ticks_(timeout_ticks),
      network_(std::move(network)),
      owned_(incarnation, timeout_ticks),
      held_(incarnation, timeout_ticks) {}

bool References::holds(const Value& reference) const noexcept {
  return static_cast<const Handle&>(detail::ReferenceBody::in(reference)).references.get() == this;
}

const detail::ReferenceBody& References::require_own(const Value& reference) const {
  if (!holds(reference))
    throw UsageError("a reference can be used only with the agent that made or received it");
  return detail::ReferenceBody::in(reference);
}

Value References::keep(int own_rank, Value value) {
  Value reference = create(own_rank, self_);
  change([&] { owned_.settle(detail::ReferenceBody::in(reference).id, {std::move(value)}); });
  return reference;
}

Value References::create(int owner_rank, std::uint64_t owner) {
  ReferenceId id{owner, self_};
  const bool is_open = change([&] {
    id.number = ++created_;
    if (owner != self_) return held_.retain(id, owner_rank, nullptr);
    owned_.promise(id);
    owned_.retain(id, OwnerTable::Use::handle);
  });
  if (!is_open) throw UsageError("this agent has left its group, and can make no more references");
  return handle_for(id, owner_rank);
}

Value References::receive(const ReferenceId& id, int owner_rank, const Acknowledgement& ack) {
  change([&] {
    id.owner == self_ ? owned_.retain(id, OwnerTable::Use::handle) : held_.retain(id, owner_rank, ack);
  });
  return handle_for(id, owner_rank);
}

void References::report(const ReferenceId& id, Failure failure) {
  auto shared = std::make_shared<const Failure>(std::move(failure));
  change([&] { id.owner == self_ ? owned_.settle(id, {.failure = shared}) : held_.report(id, shared); });
}

void References::hold_for(std::uint64_t receiver, std::vector<Value> references) {
  change([&] { in_doubt_.push_back({receiver, std::move(references)}); });
}

std::optional<Outcome> References::outcome(const ReferenceId& id) {
  if (const std::lock_guard lock(mutex_); !is_closed_) return owned_.outcome(id);
  const Failure left{Failure::Kind::lost, "the owner has left its group, which has freed its values"};
  return Outcome{.failure = std::make_shared<const Failure>(left)};
}

void References::when_settled(const ReferenceId& id, std::unique_ptr<Task> task) {
  if (!change([&] { owned_.when_settled(id, std::move(task)); })) network_->post(std::move(task));
}

std::optional<Outcome> References::await(const ReferenceId& id, Duration timeout) {
  if (std::optional<Outcome> known = outcome(id); known || timeout <= Duration::zero()) return known;
  const auto settled = detail::make_ref<detail::Pending>();
  when_settled(id, make_trigger([settled] { settled->finish(); }));
  const HandlerMarks::Blocked blocked(HandlerMarks::Stage::awaits_value, id.hash());
  settled->sleep(timeout);
  return outcome(id);
}

bool References::apply(const Claims& claims) {
  return claims.owner == self_ && change([&] { owned_.apply(claims); });
}

void References::tick() {
  const auto presence_of = [&](std::uint64_t incarnation) { return network_->presence_of(incarnation); };
  std::list<InDoubt> expired;
  change([&] {
    owned_.tick(presence_of);
    held_.tick(presence_of);
    for (auto next = in_doubt_.begin(); next != in_doubt_.end();) {
      const auto each = next++;
      if (presence_of(each->receiver) != Presence::present) ++each->ticks_away;
      if (++each->ticks > timeout_ticks_ || each->ticks_away == kTicksOfGrace)
        expired.splice(expired.end(), in_doubt_, each);
    }
  });
}

void References::expect_makers_only_from(const std::set<std::uint64_t>& creators) {
  change([&] { owned_.expect_makers_only_from(creators); });
}

void References::close() {
  std::list<InDoubt> expired;
  change([&] {
    is_closed_ = true;
    owned_.clear();
    held_.clear();
    expired.swap(in_doubt_);
  });
}

std::size_t References::value_count() {
  const std::lock_guard lock(mutex_);
  return owned_.size();
}

bool References::is_empty() {
  const std::lock_guard lock(mutex_);
  return owned_.size() == 0 && held_.size() == 0 && in_doubt_.empty();
}

Value References::handle_for(const ReferenceId& id, int owner_rank) {
  return detail::ValueAccess::make(Value::Kind::reference,
                                   detail::make_ref<const Handle>(shared_from_this(), id, owner_rank));
}

void References::release(const ReferenceId& id) noexcept {
  change([&] { id.owner == self_ ? owned_.release(id, OwnerTable::Use::handle) : held_.release(id); });
}

void References::flush(std::uint64_t owner) {
  std::optional<HolderTable::Batch> batch;
  change([&] { batch = held_.next_batch(owner); });
  if (!batch) return;
  network_->send(*batch, [self = shared_from_this(), owner](Delivery delivery) {
    self->change([&] { self->held_.on_batch_end(owner, delivery); });
  });
}

}  // namespace tensorcall::rpc
