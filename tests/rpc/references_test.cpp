// The counting of references, whatever overtakes what.

#include <list>
#include <random>

#include <gtest/gtest.h>

#include "tests/rpc/fake_group.h"

namespace tensorcall::rpc {
namespace {

using Fate = FakeGroup::Fate;

constexpr int kOwner = 0;
constexpr int kCreator = 1;
constexpr int kThird = 2;

auto into(Value& slot) {
  return [&slot](Value reference) { slot = std::move(reference); };
}

bool is_empty(FakeGroup& group, std::initializer_list<int> ranks) {
  return std::ranges::all_of(ranks, [&](int rank) { return group[rank].is_empty(); });
}

TEST(Counting, AValueGoesWithItsLastReference) {
  FakeGroup group(2);
  auto [reference, value] = group.remote(kCreator, kOwner);
  group.deliver_all();
  EXPECT_FALSE(value.expired());
  EXPECT_EQ(group.batches, 0);
  reference = {};
  group.deliver_all();
  EXPECT_TRUE(value.expired());
  EXPECT_EQ(group.batches, 1);
  EXPECT_TRUE(is_empty(group, {kOwner, kCreator}));
}

TEST(Counting, TheSenderHoldsUntilTheOwnerKnowsOfTheReceiver) {
  FakeGroup group(3);
  Value received;
  auto [reference, value] = group.remote(kCreator, kOwner);
  group.pass(kCreator, std::exchange(reference, {}), kThird, into(received));
  group.deliver_to({kOwner, kCreator});
  EXPECT_FALSE(value.expired());
  group.deliver_all();
  EXPECT_FALSE(value.expired());
  received = {};
  group.deliver_all();
  EXPECT_TRUE(value.expired());
}

TEST(Counting, AThirdPartyMayComeAndGoBeforeTheRequestArrives) {
  FakeGroup group(3);
  const auto [reference, value] = group.remote(kCreator, kOwner);
  group.pass(kCreator, reference, kThird, [](const Value& /*dropped*/) {});
  while (group.pending() > 1) group.deliver(1);
  ASSERT_NE(group.batches, 0);
  group.deliver_all();
  EXPECT_FALSE(value.expired());
}

TEST(Counting, ALateClaimDoesNotUndoTheOneAfterIt) {
  FakeGroup group(2);
  Value received;
  auto [reference, value] = group.keep(kOwner);
  group.fate = [&] { return group.batches == 1 ? Fate::late : Fate::delivered; };
  group.pass(kOwner, reference, 1, into(received));
  group.deliver_to({1});
  received = {};
  group.tick();
  while (group.pending() > 1) group.deliver(1);
  group.deliver_all();
  reference = {};
  group.deliver_all();
  EXPECT_TRUE(value.expired());
  EXPECT_TRUE(is_empty(group, {kOwner, 1}));
}

TEST(Counting, DropsInABurstShareABatch) {
  FakeGroup group(2);
  std::vector<Value> references;
  references.reserve(1000);
  while (references.size() < 1000) references.push_back(group.remote(kCreator, kOwner).reference);
  group.deliver_all();
  references.clear();
  group.deliver_all();
  EXPECT_EQ(group.batches, 1);
  EXPECT_TRUE(is_empty(group, {kOwner, kCreator}));
}

TEST(Counting, TheHoldOfOneWhoHasDiedEnds) {
  FakeGroup group(2);
  const auto [reference, value] = group.remote(kCreator, kOwner);
  group.deliver_all();
  group.kill(kCreator);
  group.tick();
  group.tick();
  group.deliver_all();
  EXPECT_TRUE(value.expired());
  EXPECT_TRUE(group[kOwner].is_empty());
}

TEST(Counting, HoldersLearnThatTheCreatorDiedBeforeItsRequestArrived) {
  FakeGroup group(2);
  const Value reference = group[kCreator].create(kOwner, group[kOwner].incarnation());
  const Value on_owner = group[kOwner].receive(FakeGroup::id_of(reference), kOwner, nullptr);
  group.kill(kCreator);
  EXPECT_FALSE(group[kOwner].outcome(FakeGroup::id_of(reference)));
  group.tick();
  group.tick();
  const Outcome outcome = group[kOwner].outcome(FakeGroup::id_of(reference)).value_or(Outcome());
  ASSERT_TRUE(outcome.failure);
  EXPECT_THROW(outcome.failure->raise("fetch"), PeerLostError);
}

TEST(Counting, OneWhoComesBackFromEvictionGetsAnErrorAndDoesNotWait) {
  FakeGroup group(2);
  const auto [reference, value] = group.remote(kCreator, kOwner);
  group.deliver_all();
  group.evict(kCreator);
  group.tick();
  group.tick();
  group.revive(kCreator);
  const Value subject = group[kOwner].receive(FakeGroup::id_of(reference), kOwner, nullptr);
  EXPECT_TRUE(group[kOwner].outcome(FakeGroup::id_of(subject)).value_or(Outcome()).failure);
}

TEST(Counting, OneWhoComesBackFromEvictionHoldsWhatHasNotBeenFreed) {
  FakeGroup group(2);
  Value received;
  auto [reference, value] = group.keep(kOwner);
  group.pass(kOwner, reference, 1, into(received));
  group.deliver_all();
  group.evict(1);
  group.tick();
  group.tick();
  group.revive(1);
  group.tick();
  reference = {};
  group.deliver_all();
  EXPECT_FALSE(value.expired());
  received = {};
  group.deliver_all();
  EXPECT_TRUE(value.expired());
}

// Members make, pass and drop references at random, and every message may overtake any other.
class Shuffle {
 public:
  static constexpr int kSize = 4;

  explicit Shuffle(unsigned seed) : random_(seed) {}

  void act() {
    const int rank = below(kSize);
    const int other = below(kSize);
    const int choice = below(10);
    if (!group.is_alive(rank) || !group.is_alive(other)) return;
    if (choice == 0) return add(rank, group.keep(rank));
    if (choice == 1) return add(rank, group.remote(rank, other));
    if (choice >= 5) return deliver_one();
    if (holds_.empty()) return;
    const auto hold = std::next(holds_.begin(), below(holds_.size()));
    if (!group.is_alive(hold->rank)) return;
    if (choice != 2) {
      group.pass(hold->rank, hold->made.reference, other, [this, other, value = hold->made.value](Value got) {
        holds_.push_back({other, {std::move(got), value}});
      });
    }
    if (below(3) != 0) holds_.erase(hold);
  }

  void settle() {
    while (group.pending() != 0) deliver_one();
  }

  bool keeps_what_is_held() const {
    return std::ranges::none_of(holds_, [&](const Hold& hold) {
      return group.is_alive(hold.rank) && is_owner_alive(hold.made.reference) && hold.made.value.expired();
    });
  }

  // Has the living drop everything, and returns whether all values have gone then.
  bool frees_everything() {
    group.fate = [] { return Fate::delivered; };
    for (int round = 0; round != 4; ++round) {
      holds_.remove_if([&](const Hold& hold) { return group.is_alive(hold.rank); });
      group.tick();
      settle();
    }
    return std::ranges::all_of(
        values_, [&](const auto& each) { return !group.is_alive(each.first) || each.second.expired(); });
  }

  int below(std::size_t bound) { return static_cast<int>(random_() % bound); }

  FakeGroup group{kSize};

 private:
  struct Hold {
    int rank;
    FakeGroup::Made made;
  };

  static int owner_of(const Value& reference) { return detail::ReferenceBody::in(reference).owner_rank; }
  bool is_owner_alive(const Value& reference) const { return group.is_alive(owner_of(reference)); }

  void add(int rank, FakeGroup::Made made) {
    values_.emplace_back(owner_of(made.reference), made.value);
    holds_.push_back({rank, std::move(made)});
  }

  void deliver_one() {
    if (group.pending() != 0) group.deliver(below(group.pending()));
  }

  std::mt19937 random_;
  std::list<Hold> holds_;
  std::vector<std::pair<int, std::weak_ptr<const void>>> values_;
};

constexpr unsigned kSeeds = 150;
constexpr int kSteps = 300;

TEST(Counting, NoOrderOfMessagesFreesAValueEarlyOrKeepsOne) {
  for (unsigned seed = 0; seed != kSeeds; ++seed) {
    Shuffle shuffle(seed);
    shuffle.group.fate = [&] {
      return seed % 2 == 0 ? Fate::delivered : static_cast<Fate>(shuffle.below(3));
    };
    for (int step = 0; step != kSteps; ++step) {
      step % 20 == 0 ? shuffle.group.tick() : shuffle.act();
      ASSERT_TRUE(shuffle.keeps_what_is_held()) << "seed " << seed;
    }
    shuffle.settle();
    ASSERT_TRUE(shuffle.keeps_what_is_held()) << "seed " << seed;
    ASSERT_TRUE(shuffle.frees_everything()) << "seed " << seed;
    ASSERT_TRUE(is_empty(shuffle.group, {0, 1, 2, 3})) << "seed " << seed;
  }
}

TEST(Counting, NorDoesADeathAtAnyMoment) {
  for (unsigned seed = 0; seed != kSeeds; ++seed) {
    Shuffle shuffle(seed);
    for (int step = 0; step != kSteps; ++step)
      step == static_cast<int>(seed) + 50 ? shuffle.group.kill(shuffle.below(Shuffle::kSize)) : shuffle.act();
    for (int tick = 0; tick != 3; ++tick) {
      shuffle.settle();
      ASSERT_TRUE(shuffle.keeps_what_is_held()) << "seed " << seed;
      shuffle.group.tick();
    }
    ASSERT_TRUE(shuffle.frees_everything()) << "seed " << seed;
  }
}

}  // namespace
}  // namespace tensorcall::rpc
