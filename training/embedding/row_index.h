// Finds the distinct ones among ids. Its buffers are reused from step to step. One thread at a time.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "training/embedding/spec.h"

namespace tensorcall::training {

class RowIndex {
 public:
  static constexpr std::int64_t kMostIds = (std::int64_t{1} << 31) - 1;

  // The ids must not be negative.
  void build(std::span<const std::int64_t> ids, std::int64_t servers);

  // The distinct rows of all servers, one server after the other.
  std::span<const Row> rows() const noexcept { return rows_; }
  // Where a server's are among them.
  std::size_t begin_of(std::size_t server) const noexcept { return starts_[server]; }
  std::size_t count_of(std::size_t server) const noexcept { return starts_[server + 1] - starts_[server]; }
  // Where each id's row is among them.
  std::span<const Row> places() const noexcept { return places_; }

 private:
  std::size_t find_distinct(std::span<const std::int64_t> ids);
  void group(std::span<const std::int64_t> distinct, std::int64_t servers);

  std::vector<Row> rows_;
  std::vector<std::size_t> starts_;
  std::vector<Row> places_;

  std::vector<std::uint32_t> slots_;
  std::vector<std::int64_t> distinct_;
  std::vector<Row> moved_;
};

}  // namespace tensorcall::training
