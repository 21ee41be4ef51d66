// Makes calls and serves them, and notes each step in the journal. Thread-safe.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "tests/chaos/plan.h"

namespace chaos {

// It must outlive the agent, whose threads use it.
class Workload {
 public:
  // `life` numbers this process among all of the run. `peers` are the names that may be called.
  Workload(std::uint64_t seed, std::uint64_t life, std::vector<std::string> peers)
      : seed_(seed), life_(life), peers_(std::move(peers)) {}

  // Before all else.
  void serve_on(tc::ProcessGroupAgent& agent);
  // Returns the outcome as the journal has it, or nothing for a call that goes on.
  std::string make(Plan plan);
  void make_any(Style style);

 private:
  static Label receive(const tc::Value& request);
  tc::Value answer(const Label& request) const;

  const std::uint64_t seed_;
  const std::uint64_t life_;
  const std::vector<std::string> peers_;
  tc::ProcessGroupAgent* agent_ = nullptr;
  std::atomic<std::uint64_t> plans_ = 0;
  std::atomic<std::uint64_t> calls_ = 0;
  std::mutex mutex_;
  std::vector<tc::Responder<>> ignored_;
};

}  // namespace chaos
