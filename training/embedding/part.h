// The rows of a table that one server has, with their optimizer. Thread-safe.
#pragma once

#include <cstdint>
#include <optional>
#include <shared_mutex>
#include <span>
#include <vector>

#include "training/embedding/row_index.h"
#include "training/embedding/rows.h"

namespace tensorcall::training {

// Distinct row numbers, and a value or a gradient for each.
struct RowValues {
  Tensor rows;
  Tensor values;
};

class TablePart {
 public:
  // Throws Error if there is no memory for it.
  TablePart(const TableSpec& spec, std::int64_t server);

  // What comes from a peer must pass this. Throws UsageError.
  RowValues checked(Tensor rows, Tensor values) const;
  // The same, and they must be finite.
  RowValues checked_gradients(Tensor rows, Tensor values) const;

  Tensor pull(const Tensor& rows) const;
  void assign(const RowValues& rows);
  // One step of the optimizer, on the sum of the gradients times `scale`.
  void step(std::span<const RowValues> gradients, double lr, double scale);

  // For checkpoints, with a tensor for each of the spec's arrays. `read` returns the memory itself, and
  // `write` leaves an array alone if it has none.
  std::vector<Tensor> read(std::int64_t first, std::int64_t count) const;
  void write(std::int64_t first, const std::vector<std::optional<Tensor>>& arrays);
  // Goes back to the initial rows, and clears the optimizer's state.
  void reset(const TableSpec& spec);
  std::int64_t steps() const;
  void set_steps(std::int64_t steps);

 private:
  RowNumbers numbers_in(const Tensor& rows) const;
  float* array(std::size_t index) const noexcept { return reinterpret_cast<float*>(arrays_[index].data()); }
  RowValues merge(std::span<const RowValues> gradients);

  const Optimizer optimizer_;
  const std::int64_t server_;
  const std::int64_t rows_;
  const std::int64_t dim_;
  std::vector<Buffer> arrays_;

  mutable std::shared_mutex mutex_;
  std::int64_t steps_ = 0;
  // For `merge`.
  std::vector<std::int64_t> all_rows_;
  RowIndex index_;
  std::vector<float> sums_;
};

}  // namespace tensorcall::training
