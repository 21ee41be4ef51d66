#include "training/embedding/spec.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "training/service.h"

namespace tensorcall::training {
namespace {

constexpr std::int64_t kMostColumns = 1 << 20;

void require_ranks(std::vector<int> ranks, std::string_view what, const Options& group) {
  std::ranges::sort(ranks);
  if (const auto twice = std::ranges::adjacent_find(ranks); twice != ranks.end())
    misuse("{} has rank {} twice", what, *twice);
  for (const int rank : ranks) {
    if (rank < 0 || (!group.elastic && rank >= group.world_size))
      misuse("{} has rank {}, which the group does not have", what, rank);
  }
}

void require_within(std::string_view name, double value, double end) {
  if (!(value >= 0 && value < end)) {
    misuse("{} is {}, but must be {}", name, value,
           std::isinf(end) ? "a finite number, and not negative" : "at least 0 and below 1");
  }
}

std::vector<int> default_trainers(const std::vector<int>& servers, int world_size) {
  std::vector<int> trainers;
  for (int rank = 0; rank != world_size; ++rank) {
    if (std::ssize(servers) == world_size || std::ranges::count(servers, rank) == 0) trainers.push_back(rank);
  }
  return trainers;
}

}  // namespace

void require_rate(double lr) { require_within("lr", lr, INFINITY); }

TableSpec::TableSpec(const TableOptions& options, const ProcessGroupAgent& agent) : TableOptions(options) {
  if (rows < 1) misuse("a table needs at least one row, and rows is {}", rows);
  if (dim < 1 || dim > kMostColumns) misuse("dim is {}, but must be from 1 to {}", dim, kMostColumns);
  if (servers.empty()) misuse("a table needs at least one server");
  if (rows / server_count() >= std::numeric_limits<Row>::max())
    misuse("a server holds under 2^32 rows, so {} rows need more than {} of them", rows, server_count());
  require_ranks(servers, "servers", agent.options());
  require_ranks(trainers, "trainers", agent.options());
  if (trainers.empty() && !agent.options().elastic) trainers = default_trainers(servers, agent.world_size());
  if (trainers.empty() && synchronous)
    misuse("in an elastic group, a synchronous table must be given its trainers");
  std::ranges::sort(trainers);

  const bool is_adagrad = optimizer.kind == Optimizer::Kind::adagrad;
  optimizer.lr = optimizer.lr.value_or(is_adagrad ? 1e-2 : 1e-3);
  optimizer.eps = optimizer.eps.value_or(is_adagrad ? 1e-10 : 1e-8);
  require_rate(*optimizer.lr);
  require_within("eps", *optimizer.eps, INFINITY);
  require_within("beta1", optimizer.beta1, 1);
  require_within("beta2", optimizer.beta2, 1);
  require_within("init_std", init_std, INFINITY);
}

std::string_view TableSpec::optimizer_name() const noexcept {
  using enum Optimizer::Kind;
  return optimizer.kind == sgd ? "sgd" : optimizer.kind == adagrad ? "adagrad" : "adam";
}

std::vector<std::string> TableSpec::arrays() const {
  if (optimizer.kind == Optimizer::Kind::adam) return {"weight", "exp_avg", "exp_avg_sq"};
  if (optimizer.kind == Optimizer::Kind::adagrad) return {"weight", "sum"};
  return {"weight"};
}

std::string TableSpec::describe() const {
  const std::string steps =
      synchronous ? fmt::format("trainers=[{}], average={}, on_loss={}", fmt::join(trainers, ", "), average,
                                on_loss == OnLoss::fail ? "fail" : "shrink")
                  : "asynchronous";
  return fmt::format(
      "rows={}, dim={}, servers=[{}], {}(lr={}, eps={}, betas=({}, {})), {}, init_std={}, seed={}", rows, dim,
      fmt::join(servers, ", "), optimizer_name(), *optimizer.lr, *optimizer.eps, optimizer.beta1,
      optimizer.beta2, steps, init_std, seed);
}

}  // namespace tensorcall::training
