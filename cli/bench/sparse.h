// `tensorcall bench sparse`: steps a second of an embedding table with one server and two synchronous
// trainers.
#pragma once

#include <cstdint>

namespace tensorcall::cli {

struct SparsePlan {
  std::int64_t rows = 30'000'000;
  double seconds = 3;
  bool json = false;
};

// Acts as the rank that the environment names, or else starts all three. Returns the exit status.
int run_sparse_bench(const SparsePlan& plan);

}  // namespace tensorcall::cli
