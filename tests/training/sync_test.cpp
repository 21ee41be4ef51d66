// tests/python/test_model_sync.py counts the bytes.

#include <tensorcall/training/model_sync.h>

#include "tests/agents/support.h"

namespace tensorcall::test {
namespace {

using testing::ElementsAre;
using training::ModelSync;
using training::TensorDict;

TensorDict flat_model(Int size, float value) {
  return {{{"", Tensor::from(std::vector<float>(size, value), {size})}}};
}
float& last_of(const TensorDict& model) {
  const Tensor& tensor = model.tensors.at(0).second;
  return tensor.data<float>()[tensor.numel() - 1];
}

struct Syncs {
  explicit Syncs(int size, const training::SyncOptions& options = {}) : group(size, "shm") {
    for (int rank = 0; rank != size; ++rank) syncs.emplace_back(group[rank], "model", options);
  }

  Cluster group;
  std::vector<ModelSync> syncs;
};

// Every 50th element, or all of them, is the version's number.
void set_version(const TensorDict& model, std::uint64_t number) {
  const Tensor& tensor = model.tensors[0].second;
  const auto value = static_cast<float>(number);
  if (number % 8 == 1) std::fill_n(tensor.data<float>(), tensor.numel(), value + 0.1f);
  for (Int i = 0; i < tensor.numel(); i += 50) tensor.data<float>()[i] = value;
}

TEST(WeightSync, ReceiversGetWholeVersionsWhileThePublisherGoesOn) {
  constexpr Int kSize = 3'500'000;
  constexpr std::uint64_t kLast = 20;
  Syncs all(4);
  in_parallel(4, [&](int rank) {
    ModelSync& sync = all.syncs[rank];
    TensorDict model = flat_model(kSize, 0);
    const TensorDict expected = flat_model(kSize, 0);
    for (std::uint64_t number = 0; number != kLast;) {
      if (rank == 0) {
        set_version(model, number + 1);
        number = sync.publish(model);
        continue;
      }
      if (rank == 1) number = sync.pull_into(model, {.after = number});
      if (rank == 2) number = sync.apply(sync.prefetch(model, {.after = number}), model);
      if (rank == 3) {
        training::Buckets buckets = sync.pull_buckets({.after = number});
        number = buckets.number();
        model = buckets.next().value();
        EXPECT_FALSE(buckets.next());
      }
      set_version(expected, (number - 1) / 8 * 8 + 1);
      set_version(expected, number);
      ASSERT_EQ(std::memcmp(model.tensors[0].second.data(), expected.tensors[0].second.data(), 4 * kSize), 0);
    }
  });
}

TEST(WeightSync, ReceiversGetWholeVersionsWhileLiveOnesComeAndGo) {
  constexpr Int kSize = 1'000'000;
  constexpr std::uint64_t kLast = 12;
  Syncs all(4);
  in_parallel(4, [&](int rank) {
    ModelSync& sync = all.syncs[rank];
    const TensorDict model = flat_model(kSize, 0);
    auto* const elements = model.tensors[0].second.data<float>();
    for (std::uint64_t number = 0; number != kLast;) {
      if (rank == 0) {
        std::fill_n(elements, kSize, static_cast<float>(number + 1));
        number = sync.begin_live(model, {.keep = number + 1 == kLast});
        // Rank 1 has finished by then, and the others are anywhere.
        all.group[0].barrier({0, 1});
        sync.end_live();
        continue;
      }
      if (rank == 1) {
        number = sync.pull_into(model, {.after = number});
        all.group[1].barrier({0, 1});
      }
      if (rank == 2) number = sync.pull_into(model, {.after = number});
      if (rank == 3)
        number = sync.apply(sync.prefetch(model, {.after = number + 4 < kLast ? number + 4 : number}), model);
      ASSERT_EQ(std::count(elements, elements + kSize, static_cast<float>(number)), kSize);
    }
  });
}

TEST(WeightSync, ASliceComesFromThePublishersThatHoldIt) {
  Syncs all(3, {.servers = {0, 1}});
  const auto part = [](std::vector<float> elements, const Shape& shape, const Shape& offset) {
    return TensorDict{.tensors = {{"w", Tensor::from(std::move(elements), shape)}},
                      .slices = {{"w", {offset, {2, 2}}}}};
  };
  all.syncs[0].publish(part({1, 2}, {1, 2}, {0, 0}), 7);
  std::optional<TensorDict> bucket = part({3, 4}, {1, 2}, {1, 0});
  all.syncs[1].publish_buckets([&] { return std::exchange(bucket, std::nullopt); }, 7);
  const TensorDict column = part({0, 0}, {2, 1}, {0, 1});
  EXPECT_EQ(all.syncs[2].pull_into(column), 7);
  EXPECT_THAT(std::vector(column.tensors[0].second.data<float>(), &last_of(column) + 1), ElementsAre(2, 4));

  std::array<float, 2> memory{};
  const TensorDict overlapping{{{"w", Tensor::view(memory.data(), {2, 2}, {0, 1})}}};
  EXPECT_FAILS(UsageError, "'w' cannot be written in place", all.syncs[2].pull_into(overlapping));
}

TEST(Rounds, PeersThatWaitForEachVersionAreAllAveraged) {
  for (const auto lossy : {training::Lossy::none, training::Lossy::top_k}) {
    Syncs all(4, {.compress = true, .lossy = lossy});
    in_parallel(4, [&](int rank) {
      TensorDict model = flat_model(5000, 0);
      for (int round = 0; round != 10; ++round) {
        if (rank == 0) {
          all.syncs[0].publish(model);
          model = all.syncs[0].collect({1, 2, 3}).model;
          EXPECT_NEAR(last_of(model), 14.0 * (round + 1), 1e-3);
        } else {
          const training::Version version = all.syncs[rank].pull(round);
          last_of(version.model) += 6.0f * static_cast<float>(rank);
          EXPECT_TRUE(all.syncs[rank].push(version, rank));
        }
      }
    });
  }
}

TEST(Rounds, OnlySoManyLargeUpdatesAreAdmittedAtOnce) {
  Syncs all(2);
  all.syncs[0].publish(flat_model(100'000, 0));
  const Value stamp =
      all.group[1].call(0, "tensorcall:internal/watch/model/model/open", std::pair(0, 0), 0, 1).items()[0];
  const auto offer = [&] {
    return all.group[1].call<int>(0, "tensorcall:model/model/offer", stamp, 1 << 30);
  };
  EXPECT_TRUE(eventually([&] { return offer() == 2; }));
  // The one that was admitted never comes, and the next gets its place.
  training::Version version = all.syncs[1].pull();
  version.model = flat_model(100'000, 1);
  EXPECT_TRUE(all.syncs[1].push(version));
}

TEST(Rounds, APeerThatLeavesIsNotWaitedFor) {
  Syncs all(3);
  all.syncs[0].publish(flat_model(1, 0));
  in_parallel(3, [&](int rank) {
    if (rank == 2) return all.group.destroy(2);
    if (rank == 1) return void(all.syncs[1].push(all.syncs[1].pull()));
    EXPECT_FAILS(PeerLostError, "1 of the 2 updates", all.syncs[0].collect({1, 2}, kNoTimeout, 2));
    EXPECT_THAT(all.syncs[0].collect({1, 2, 2}, kNoTimeout).missing, ElementsAre(2, 2));
  });
}

}  // namespace
}  // namespace tensorcall::test
