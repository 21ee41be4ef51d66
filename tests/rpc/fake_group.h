// Agents that do nothing but count references, on a network where the test decides what arrives when.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "rpc/references/references.h"

namespace tensorcall::rpc {

class FakeGroup {
 public:
  // A reference, and a way to see whether its value exists.
  struct Made {
    Value reference;
    std::weak_ptr<const void> value;
  };

  explicit FakeGroup(int size, int wait_limit = 1000) : presence_(size, Presence::present) {
    for (int rank = 0; rank < size; ++rank) {
      members_.push_back(std::make_shared<References>(incarnation_of(rank), wait_limit,
                                                      std::make_unique<Network>(*this, rank)));
    }
  }
  FakeGroup(const FakeGroup&) = delete;
  FakeGroup& operator=(const FakeGroup&) = delete;
  ~FakeGroup() {
    for (const auto& member : members_) member->close();
    while (!events_.empty()) take(0);
  }

  References& operator[](int rank) { return *members_.at(rank); }
  bool is_alive(int rank) const { return presence_.at(rank) == Presence::present; }

  Made keep(int owner) {
    auto value = std::make_shared<int>();
    return {members_.at(owner)->keep(owner, boxed(value)), value};
  }

  // As with a real call: the request arrives, the function returns, and the creator hears of that.
  Made remote(int creator, int owner) {
    auto value = std::make_shared<int>();
    const Value reference = members_.at(creator)->create(owner, incarnation_of(owner));
    at(owner, [=, this] {
      auto maker = std::make_shared<References::Maker>(members_.at(owner), id_of(reference), "make");
      at(owner, [=, this] {
        maker->keep(boxed(value));
        at(creator, [reference] {});
      });
    });
    return {reference, value};
  }

  // The sender keeps its copy until the acknowledgement has come back, or the connection has ended.
  void pass(int sender, const Value& reference, int receiver, const std::function<void(Value)>& on_arrival) {
    at(receiver, [=, this] {
      const Acknowledgement ack(this, [=, this](const void* /*ack*/) {
        if (is_alive(receiver)) return at(sender, [reference] {});
        members_.at(sender)->hold_for(incarnation_of(receiver), {reference});
      });
      const detail::ReferenceBody& body = detail::ReferenceBody::in(reference);
      on_arrival(members_.at(receiver)->receive(body.id, body.owner_rank, ack));
    });
  }

  // What it has sent may still arrive, but it does nothing more.
  void kill(int rank) {
    evict(rank);
    members_.at(rank)->close();
  }
  void evict(int rank) { presence_.at(rank) = Presence::absent; }
  void revive(int rank) { presence_.at(rank) = Presence::present; }
  void tick() {
    for (std::size_t rank = 0; rank != members_.size(); ++rank) {
      if (presence_[rank] == Presence::present) members_[rank]->tick();
    }
  }

  std::size_t pending() const { return events_.size(); }
  void deliver(std::size_t index) {
    const Event event = take(index);
    if (is_alive(event.rank)) event.action();
  }
  // Runs what happens on these members alone, oldest first, until there is no more of it.
  void deliver_to(std::initializer_list<int> ranks) {
    const auto is_due = [&](const Event& event) { return std::ranges::count(ranks, event.rank) != 0; };
    for (auto next = events_.begin(); (next = std::ranges::find_if(events_, is_due)) != events_.end();)
      deliver(next - events_.begin());
  }
  void deliver_all() {
    while (pending() != 0) deliver(0);
  }

  static const ReferenceId& id_of(const Value& reference) { return detail::ReferenceBody::in(reference).id; }

  enum class Fate : std::uint8_t { delivered, lost, late };
  // Asked for each batch of claims. The sender takes a late one for lost.
  std::function<Fate()> fate = [] { return Fate::delivered; };
  int batches = 0;

 private:
  struct Event {
    int rank;
    std::function<void()> action;
  };

  class Network final : public References::Network {
   public:
    Network(FakeGroup& group, int rank) : group_(group), rank_(rank) {}

    Presence presence_of(std::uint64_t incarnation) override {
      return group_.presence_.at(incarnation - incarnation_of(0));
    }
    void send(const HolderTable::Batch& batch, std::function<void(Delivery)> on_end) override {
      ++group_.batches;
      const Fate fate = group_.is_alive(batch.owner_rank) ? group_.fate() : Fate::lost;
      if (fate != Fate::delivered) group_.at(rank_, [on_end] { on_end(Delivery::failed); });
      if (fate == Fate::lost) return;
      group_.at(batch.owner_rank, [=, this, owner = batch.owner_rank, bytes = batch.claims.encode()] {
        group_[owner].apply(Claims::decode(bytes));
        if (fate == Fate::delivered) group_.at(rank_, [on_end] { on_end(Delivery::done); });
      });
    }
    void post(std::unique_ptr<Task> task) noexcept override {
      group_.at(rank_, [shared = std::shared_ptr(std::move(task))] { shared->run(); });
    }
    void post_urgent(std::unique_ptr<Task> task) noexcept override { post(std::move(task)); }

   private:
    FakeGroup& group_;
    const int rank_;
  };

  static std::uint64_t incarnation_of(int rank) { return 100 + rank; }
  static Value boxed(const std::shared_ptr<int>& value) {
    return detail::to_value(Object<std::shared_ptr<int>>::make(value));
  }

  void at(int rank, std::function<void()> action) { events_.push_back({rank, std::move(action)}); }
  Event take(std::size_t index) {
    Event event = std::move(events_.at(index));
    events_.erase(events_.begin() + static_cast<std::ptrdiff_t>(index));
    return event;
  }

  std::vector<Presence> presence_;
  std::vector<std::shared_ptr<References>> members_;
  std::deque<Event> events_;
};

}  // namespace tensorcall::rpc
