// An embedding table whose rows are spread over servers, which also run its optimizer. Only the distinct rows
// that a step touches travel. Any thread may use it. See docs/embeddings.md.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tensorcall/agent.h>
#include <tensorcall/detail/export.h>
#include <tensorcall/tensor.h>
#include <tensorcall/training/tensor_dict.h>

namespace tensorcall::training {

// As PyTorch's SGD, Adagrad and SparseAdam, with their defaults.
struct Optimizer {
  enum class Kind : std::uint8_t { sgd, adagrad, adam };

  Kind kind = Kind::sgd;
  // Unset means 0.01 for Adagrad, and 0.001 for the others.
  std::optional<double> lr;
  // Unset means 1e-10 for Adagrad, and 1e-8 for Adam.
  std::optional<double> eps;
  double beta1 = 0.9;
  double beta2 = 0.999;
};

// Every rank must give the same options.
struct TableOptions {
  // What a synchronous step does when a trainer has left the group.
  enum class OnLoss : std::uint8_t { fail, shrink };

  std::int64_t rows = 0;
  std::int64_t dim = 0;
  // Ranks. Row i is on servers[i % servers.size()].
  std::vector<int> servers = {0};
  // The ranks that a synchronous step waits for. Empty means all but the servers, or all if all are servers.
  std::vector<int> trainers;
  Optimizer optimizer;

  // Whether a step takes one push from every trainer. Otherwise each push is a step of its own.
  bool synchronous = true;
  // Whether a synchronous step takes the mean of the trainers' gradients, instead of their sum.
  bool average = false;
  OnLoss on_loss = OnLoss::fail;

  // Rows start out normally distributed, and alike for any number of servers.
  double init_std = 1.0;
  std::uint64_t seed = 0;
};

// The two parts of what a table holds. `weight` is one tensor of that name. The optimizer's is under
// PyTorch's names: "sum" for Adagrad, or "exp_avg" and "exp_avg_sq" for Adam, and the int64 scalar "step".
// SGD has none.
enum class TableState : std::uint8_t { weight, optimizer };

// Ids are int64 or int32 tensors of any shape, and rows are float32. Bad arguments, such as an id out of
// range or a gradient that is not finite, throw UsageError and change nothing. Calls have the agent's
// timeout. Once a server has been restarted, calls to it throw PeerLostError until the rows are loaded or
// reset.
class TENSORCALL_API EmbeddingTable {
 public:
  // Make it on every rank that serves or uses it, before or after `join`. A server serves its rows until the
  // agent leaves, whether or not this object is kept. It must not be used after its agent is gone.
  EmbeddingTable(ProcessGroupAgent& agent, const std::string& name, const TableOptions& options);
  EmbeddingTable(EmbeddingTable&&) noexcept;
  EmbeddingTable& operator=(EmbeddingTable&&) noexcept;
  ~EmbeddingTable();

  // Returns a row for each id: the ids' shape, followed by `dim`.
  Tensor pull(const Tensor& ids);
  // Sends a gradient for each id, and waits until the servers have taken the step. Returns how many trainers
  // took part. `lr` replaces the optimizer's learning rate for that step.
  int push(const Tensor& ids, const Tensor& gradients, std::optional<double> lr = {});
  // Steps no longer wait for this trainer, until it pushes again or all trainers have left.
  void leave();
  // The ranks that train it, in rising order. Empty if that is open, as it may be in an elastic group.
  std::vector<int> trainers() const;

  // Overwrites rows, and leaves their optimizer state. Of equal ids the last counts.
  void assign(const Tensor& ids, const Tensor& rows);

  // Writes the rows and the optimizer's state into a folder on this machine, as they are between two steps.
  // It replaces the checkpoint there all at once.
  void save(const std::filesystem::path& folder);
  // Reads a checkpoint, which may come from any number of servers. A damaged one throws SerializationError,
  // and changes nothing.
  void load(const std::filesystem::path& folder);

  // These read and write the same data in memory, for a table that fits there.
  TensorDict state(TableState which);
  void load_state(TableState which, const TensorDict& state);
  // Goes back to the initial rows, and clears the optimizer's state.
  void reset();

 private:
  class Client;
  std::unique_ptr<Client> client_;
};

}  // namespace tensorcall::training
