// The two ranks of `tensorcall bench`: rank 0 calls and prints, and rank 1 serves.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace tensorcall::cli {

struct BenchPlan {
  // Empty means each that the agent's options allow.
  std::string transport;
  std::vector<std::size_t> sizes = {8, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 8 << 20, 64 << 20};
  bool json = false;
};

// Acts as the rank that the environment names, or else starts both. Returns the exit status.
int run_bench(const BenchPlan& plan);

}  // namespace tensorcall::cli
