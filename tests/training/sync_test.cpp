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
  const Value stamp = all.group[1].call(0, "tensorcall:model/model/get", std::pair(0, 0), 0).items()[0];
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
