#include "cli/bench/sparse.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <random>

#include <fmt/core.h>

#include <tensorcall/tensorcall.h>
#include <tensorcall/training/embedding.h>

#include "cli/bench/group.h"
#include "cli/bench/sampler.h"
#include "cli/run/launch.h"

// bench/python_echo/sparse.py has the same work, for the peers.
namespace tensorcall::cli {
namespace {

constexpr std::int64_t kDim = 8;
constexpr std::int64_t kSamples = 4096;
constexpr std::int64_t kFields = 26;
constexpr double kExponent = 1.1;
// A prime. Multiplying by it scatters the hot ids.
constexpr std::uint64_t kScatter = 2'654'435'761;
// Drawn beforehand and used in turn. Their rows are far more than any cache holds.
constexpr int kBatches = 64;
constexpr double kRate = 0.01;

// Devroye's rejection method, as in NumPy.
std::uint64_t draw_zipf(std::mt19937_64& random) {
  const double bound = std::pow(2.0, kExponent - 1);
  std::uniform_real_distribution<double> uniform;
  while (true) {
    const double x = std::floor(std::pow(1 - uniform(random), -1 / (kExponent - 1)));
    const double t = std::pow(1 + 1 / x, kExponent - 1);
    if (x < 0x1p63 && uniform(random) * x * (t - 1) / (bound - 1) <= t / bound)
      return static_cast<std::uint64_t>(x);
  }
}

class SparseTrainer {
 public:
  SparseTrainer(training::EmbeddingTable& table, std::uint64_t rows, int seed) : table_(table) {
    std::mt19937_64 random(seed);
    for (Tensor& batch : batches_) {
      batch = Tensor::empty({kSamples, kFields}, DType::int64);
      std::generate_n(batch.data<std::int64_t>(), batch.numel(),
                      [&] { return static_cast<std::int64_t>(draw_zipf(random) % rows * kScatter % rows); });
    }
  }

  // Every sample's rows should sum to 1. Returns the mean of half the squared error.
  double step() {
    const Tensor& ids = batches_[steps_++ % kBatches];
    const Tensor pulled = table_.pull(ids);
    const float* row = pulled.data<float>();
    double loss = 0;
    for (auto& gradient : gradients_) {
      std::array<float, kDim> sum{};
      for (std::int64_t field = 0; field != kFields; ++field, row += kDim) {
        for (std::int64_t i = 0; i != kDim; ++i) sum[i] += row[i];
      }
      for (std::int64_t i = 0; i != kDim; ++i) {
        loss += (sum[i] - 1) * (sum[i] - 1) / 2;
        gradient[i] = (sum[i] - 1) / kSamples;
      }
    }
    table_.push(ids, Tensor::view(gradients_[0].data(), {kSamples, kFields, kDim}, {kDim, 0, 1}));
    return loss / kSamples;
  }

  bench::Seconds time(std::int64_t steps) {
    const auto start = std::chrono::steady_clock::now();
    for (std::int64_t i = 0; i != steps; ++i) step();
    return std::chrono::steady_clock::now() - start;
  }

 private:
  training::EmbeddingTable& table_;
  std::array<Tensor, kBatches> batches_;
  std::vector<std::array<float, kDim>> gradients_{kSamples};
  std::int64_t steps_ = 0;
};

std::int64_t peak_memory() {
  rusage usage{};
  ::getrusage(RUSAGE_SELF, &usage);
  return std::int64_t{usage.ru_maxrss} * 1024;
}

void train_and_report(ProcessGroupAgent& agent, training::EmbeddingTable& table, const SparsePlan& plan) {
  constexpr std::int64_t kWarmUp = 10;
  SparseTrainer trainer(table, plan.rows, agent.rank());
  const double first_loss = trainer.step();
  const double estimate = plan.seconds / trainer.time(kWarmUp).count() * kWarmUp;
  const auto steps = agent.broadcast(std::max(kWarmUp, static_cast<std::int64_t>(estimate)), 1, {1, 2});
  const double rate = static_cast<double>(steps) / trainer.time(steps).count();
  const double last_loss = trainer.step();
  if (!(last_loss < first_loss))
    throw std::runtime_error("the loss has not fallen, so the table is not learning");
  if (agent.rank() != 1) return;

  const auto memory = agent.call<std::int64_t>(0, "peak_memory");
  const std::int64_t table_bytes = plan.rows * kDim * 4;
  const std::string transport = agent.stats(0).transport;
  if (plan.json) {
    fmt::print(
        "{{\"rows\": {}, \"dim\": {}, \"transport\": \"{}\", \"steps\": {}, \"steps_per_s\": {:.1f}, "
        "\"first_loss\": {:.4f}, \"last_loss\": {:.4f}, \"table_bytes\": {}, \"server_peak_bytes\": {}}}\n",
        plan.rows, kDim, transport, steps, rate, first_loss, last_loss, table_bytes, memory);
  } else {
    fmt::print("{} x {} table, 1 server, 2 synchronous trainers, {} x {} ids each, over {}\n", plan.rows,
               kDim, kSamples, kFields, transport);
    fmt::print("steps_per_s    {:.1f}\nloss           {:.4f} to {:.4f}\nserver memory  {:.3f}x the table\n",
               rate, first_loss, last_loss, static_cast<double>(memory) / static_cast<double>(table_bytes));
  }
}

}  // namespace

int run_sparse_bench(const SparsePlan& plan) {
  Options options = Options::from_env();
  options.metrics_port = 0;
  if (is_alone(options)) {
    Job job{.ranks = 3,
            .command = {std::filesystem::read_symlink("/proc/self/exe"), "bench", "sparse",
                        fmt::format("--rows={}", plan.rows), fmt::format("--seconds={}", plan.seconds)}};
    if (plan.json) job.command.emplace_back("--json");
    return launch(job);
  }
  if (options.world_size != 3) throw UsageError("bench sparse takes three ranks: a server and two trainers");

  ProcessGroupAgent agent(options);
  training::EmbeddingTable table(
      agent, "bench", {.rows = plan.rows, .dim = kDim, .optimizer = {.lr = kRate}, .init_std = 0.01});
  agent.serve("peak_memory", &peak_memory);
  agent.join();
  if (agent.rank() != 0) train_and_report(agent, table, plan);
  agent.shutdown();
  return 0;
}

}  // namespace tensorcall::cli
