// tests/python/test_embedding.py compares the optimizers with PyTorch's, and kills processes.

#include <cmath>
#include <filesystem>
#include <numeric>
#include <thread>

#include <tensorcall/training/embedding.h>

#include "tests/agents/support.h"
#include "training/embedding/row_index.h"
#include "training/random.h"

namespace tensorcall::test {
namespace {

using training::EmbeddingTable;
using training::TableOptions;

Tensor id_list(std::vector<Int> ids) {
  const Shape shape{ids.size()};
  return Tensor::from(std::move(ids), shape);
}

Tensor ids_below(Int count) {
  std::vector<Int> ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return id_list(std::move(ids));
}

Tensor rows_filled(Int count, Int dim, float value) {
  return Tensor::from(std::vector<float>(count * dim, value), {count, dim});
}

bool all_are(const Tensor& rows, float value) {
  return std::all_of(rows.data<float>(), rows.data<float>() + rows.numel(),
                     [&](float each) { return each == value; });
}

// A table on every rank. With these options, a gradient of -1 adds 1.
struct Tables {
  Tables(int size, TableOptions options) : group(size, "shm") {
    options.optimizer.lr = 1;
    options.init_std = 0;
    for (int rank = 0; rank != size; ++rank) tables.emplace_back(group[rank], "table", options);
  }

  Cluster group;
  std::vector<EmbeddingTable> tables;
};

TEST(RowIndex, FindsEachIdsRowOnItsServerOnce) {
  training::RowIndex index;
  training::Random random(1, 1);
  for (const Int count : {1000, 0, 1, 2, 5, 5000}) {
    for (const Int servers : {1, 3}) {
      std::vector<Int> ids(count);
      for (Int& id : ids) id = static_cast<Int>(random.below(count)) << 16;
      index.build(ids, servers);
      EXPECT_EQ(index.rows().size(), std::set(ids.begin(), ids.end()).size());
      for (Int i = 0; i != count; ++i) {
        ASSERT_EQ(index.rows()[index.places()[i]], ids[i] / servers);
        ASSERT_LT(index.places()[i] - index.begin_of(ids[i] % servers), index.count_of(ids[i] % servers));
      }
    }
  }
}

TEST(Table, EveryTrainerSeesEachStepWholeOnAllServers) {
  for (const Int dim : {1, 3, 4, 8, 16, 70}) {
    Tables all(3, {.rows = 100, .dim = dim, .servers = {0, 1, 2}});
    in_parallel(3, [&](int rank) {
      for (int step = 0; step != 10; ++step) {
        EXPECT_TRUE(all_are(all.tables[rank].pull(ids_below(100)), 3.0f * step));
        EXPECT_EQ(all.tables[rank].push(ids_below(100), rows_filled(100, dim, -1)), 3);
      }
    });
  }
}

TEST(Table, AsynchronousPushesFromManyThreadsAllCount) {
  Tables all(3, {.rows = 10, .dim = 2, .servers = {0, 1}, .synchronous = false});
  in_parallel(4, [&](int thread) {
    for (int step = 0; step != 25; ++step) {
      all.tables[2].push(id_list({thread, 9, 9}), rows_filled(3, 2, -1));
      EXPECT_TRUE(all_are(all.tables[2].pull(id_list({thread})), step + 1.0f));
    }
  });
  EXPECT_TRUE(all_are(all.tables[0].pull(id_list({9})), 200));
}

TEST(Table, ALostTrainerFailsTheStepWhichThenChangesNoServer) {
  Tables all(4, {.rows = 10, .dim = 2, .servers = {0, 1}});
  std::thread dying([&] { all.group.destroy(3); });
  EXPECT_FAILS(PeerLostError, "rank 3 has left", all.tables[2].push(ids_below(10), rows_filled(10, 2, -1)));
  dying.join();
  EXPECT_TRUE(all_are(all.tables[2].pull(ids_below(10)), 0));
}

TEST(Table, ACheckpointTakenDuringStepsHasWholeSteps) {
  const auto folder = std::filesystem::temp_directory_path() / std::to_string(training::unique_number());
  Tables busy(4, {.rows = 101, .dim = 2, .servers = {0, 1}});
  Tables quiet(3, {.rows = 101, .dim = 2, .servers = {0, 1, 2}});
  std::atomic<bool> done = false;
  in_parallel(3, [&](int role) {
    if (role != 2) {
      while (!done) busy.tables[2 + role].push(ids_below(101), rows_filled(101, 2, -1));
      return busy.tables[2 + role].leave();
    }
    for (int each = 0; each != 10; ++each) {
      busy.tables[1].save(folder);
      quiet.tables[0].load(folder);
      const Tensor rows = quiet.tables[0].pull(ids_below(101));
      EXPECT_TRUE(all_are(rows, rows.data<float>()[0]));
    }
    done = true;
  });
  std::filesystem::remove_all(folder);
}

TEST(Table, AServerRefusesRowsThatItLacks) {
  Tables all(2, {.rows = 10, .dim = 2, .synchronous = false});
  const Tensor rows = Tensor::from(std::vector<std::uint32_t>{1, 10}, {2});
  const auto call = [&](const std::string& verb, auto... arguments) {
    all.group[1].call(0, "tensorcall:table/table/" + verb, arguments...);
  };
  EXPECT_FAILS(RemoteError, "no row 10", call("pull", rows));
  EXPECT_FAILS(RemoteError, "no row 10", call("update", rows, rows_filled(2, 2, 1), 1.0));
  EXPECT_FAILS(RemoteError, "do not fit",
               call("update", Tensor::view(rows.data<std::uint32_t>(), {1}), rows_filled(1, 1, 1), 1.0));
  EXPECT_TRUE(all_are(all.tables[1].pull(ids_below(10)), 0));
}

TEST(Table, GradientsThatAreNotFiniteChangeNoServer) {
  Tables all(3, {.rows = 100, .dim = 3, .servers = {0, 1}, .synchronous = false});
  for (const float bad : {INFINITY, -INFINITY, NAN}) {
    for (const Int place : {0, 100, 299}) {
      const Tensor gradients = rows_filled(100, 3, 1);
      gradients.data<float>()[place] = bad;
      EXPECT_FAILS(UsageError, "an infinity or a NaN", all.tables[2].push(ids_below(100), gradients));
    }
  }
  const Tensor row = Tensor::from(std::vector<std::uint32_t>{1}, {1});
  const auto call = [&](const std::string& verb, auto... more) {
    all.group[2].call(0, "tensorcall:table/table/" + verb, row, rows_filled(1, 3, NAN), more...);
  };
  EXPECT_FAILS(RemoteError, "a NaN", call("update", 1.0));
  EXPECT_FAILS(RemoteError, "a NaN", call("stage", 7));
  EXPECT_FAILS(RemoteError, "a NaN", call("push", 1.0, 7));
  EXPECT_TRUE(all_are(all.tables[2].pull(ids_below(100)), 0));
}

TEST(Table, ItsStateIsReadLoadedAndReset) {
  using enum training::TableState;
  // With Adagrad's state, that is two pieces.
  const Int rows = 700'001;
  Tables all(3,
             {.rows = rows, .dim = 4, .servers = {0, 1}, .optimizer = {training::Optimizer::Kind::adagrad}});
  EmbeddingTable& table = all.tables[2];
  const Tensor ids = id_list({0, rows - 2, rows - 1});
  table.push(ids, rows_filled(3, 4, -3));
  const training::TensorDict weights = table.state(weight);
  const training::TensorDict sums = table.state(optimizer);
  EXPECT_EQ(weights.tensors.at(0).second.data<float>()[rows * 4 - 1], 1);
  EXPECT_EQ(*sums.tensors.at(1).second.data<Int>(), 1);

  table.reset();
  EXPECT_FAILS(UsageError, "has no 'weight'", table.load_state(weight, sums));
  EXPECT_TRUE(all_are(table.pull(ids), 0));
  EXPECT_TRUE(all_are(table.state(optimizer).tensors.at(0).second, 0));

  table.load_state(optimizer, sums);
  table.load_state(weight, weights);
  table.push(ids, rows_filled(3, 4, -4));
  EXPECT_TRUE(all_are(table.pull(ids), 1 + 4.0f / 5));
}

TEST(Table, ARestartedServerRefusesCallsUntilAReset) {
  const Port port;
  const auto join = [&](int rank) {
    Options options = options_for(rank, -1, port);
    options.elastic = true;
    options.name = "member" + std::to_string(rank);
    auto agent = std::make_unique<Agent>(options);
    agent->join();
    return agent;
  };
  const TableOptions options{.rows = 4, .dim = 1, .servers = {1}, .trainers = {0}, .init_std = 0};
  const auto trainer = join(0);
  auto server = join(1);
  EmbeddingTable table(*trainer, "table", options);
  const EmbeddingTable first(*server, "table", options);
  table.push(ids_below(4), rows_filled(4, 1, -1));

  server.reset();
  server = join(1);
  const EmbeddingTable second(*server, "table", options);
  EXPECT_FAILS(PeerLostError, "was restarted", table.pull(ids_below(4)));
  EXPECT_FAILS(PeerLostError, "was restarted", table.push(ids_below(4), rows_filled(4, 1, -1)));
  table.reset();
  EXPECT_TRUE(all_are(table.pull(ids_below(4)), 0));
}

TEST(Table, ALoadThatIsCutOffIsNeverReadAndHoldsNobodyUp) {
  Tables all(3, {.rows = 10, .dim = 2, .synchronous = false});
  all.group[2].call(0, "tensorcall:table/table/hold", 7);
  all.group[2].call(0, "tensorcall:table/table/write", 7, 0, std::vector{rows_filled(5, 2, 1)});
  std::thread dying([&] { all.group.destroy(2); });
  EXPECT_FAILS(UsageError, "load it again", all.tables[1].pull(ids_below(10)));
  dying.join();
  EXPECT_FAILS(UsageError, "load it again", all.tables[1].push(ids_below(1), rows_filled(1, 2, 1)));
}

}  // namespace
}  // namespace tensorcall::test
