// Reads and writes runs of a table's rows, while all its servers keep them still. One thread at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "training/embedding/hold.h"
#include "training/embedding/spec.h"
#include "training/random.h"
#include "training/service.h"

namespace tensorcall::training {

// Some of the spec's arrays, by their indices.
struct ArrayRange {
  std::size_t begin;
  std::size_t end;
};

class HeldTable {
 public:
  HeldTable(const Service& service, const TableSpec& spec) noexcept : service_(service), spec_(spec) {}
  HeldTable(const HeldTable&) = delete;
  HeldTable& operator=(const HeldTable&) = delete;
  ~HeldTable();

  // Takes or renews the hold. Returns the state of the worst server.
  RowState hold();
  // The count of steps, as of that.
  std::int64_t steps() const noexcept { return steps_; }
  std::uint64_t token() const noexcept { return token_; }
  // How many rows to read or write at a time.
  std::int64_t rows_per_piece() const;

  // The ids from `first` to `end`.
  std::vector<Tensor> read(std::int64_t first, std::int64_t end, ArrayRange range) const;
  // The table refuses all use from the first of these until `finish_writing`. The arrays are dense, and
  // start with the one that has the index `first_array`.
  void write(std::int64_t first, const std::vector<Tensor>& arrays, std::size_t first_array = 0) const;
  // Writes the initial rows, and clears the optimizer's state.
  void reset() const;
  void finish_writing(std::int64_t steps) const;

 private:
  Tensor rows_of(std::int64_t server, std::int64_t first, const Tensor& array) const;

  const Service& service_;
  const TableSpec& spec_;
  const std::uint64_t token_ = unique_number();
  std::int64_t steps_ = 0;
};

}  // namespace tensorcall::training
