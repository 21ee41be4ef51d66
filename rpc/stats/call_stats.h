// The calls of one link or of many, counted by function. Not thread-safe.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include <tensorcall/stats.h>

#include "core/os/clock.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

// Durations in eight steps for each doubling, from 64 ns.
class Histogram {
 public:
  void add(Duration time, std::uint64_t weight);
  void add(const Histogram& other);
  CallStats::Latency summary() const noexcept;
  // Exact for a limit that is a power of two, and for kNoTimeout.
  std::uint64_t count_below(Duration limit) const noexcept;
  double total_seconds() const noexcept { return total_nanoseconds_ / 1e9; }

 private:
  std::uint64_t& count_of(std::size_t bucket);
  [[gnu::cold]] void widen(std::size_t bucket);

  // Only from the lowest step that has occurred, which is `first_`, to the highest.
  std::vector<std::uint64_t> counts_;
  std::size_t first_ = 0;
  Duration longest_{};
  double total_nanoseconds_ = 0;
};

// One function's calls in one direction.
class Counters {
 public:
  // Counts a call, and returns for how many calls its time will stand, or 0 if it is not to be timed. Two
  // readings of the clock are a twentieth of a small call, so a function that stays quick is sampled: at
  // random, which keeps in step with no loop of the program's.
  std::uint32_t begin_call() noexcept {
    ++counts_.calls;
    if (quick_in_a_row_ < kQuickBeforeSampling) return 1;
    dice_ = dice_ * 1664525 + 1013904223;
    return dice_ < UINT32_MAX / kOneIn ? kOneIn : 0;
  }
  [[gnu::noinline]] void add_time(Duration time, std::uint32_t weight);
  void add_error() noexcept { ++counts_.errors; }
  void add_sent(const serde::Preamble& preamble, std::size_t buffers) noexcept {
    add(counts_.sent, preamble, buffers);
  }
  void add_received(const serde::Preamble& preamble, std::size_t buffers) noexcept {
    add(counts_.received, preamble, buffers);
  }
  void add_open_call(Duration age) noexcept;

  void add(const Counters& other);
  CallStats stats() const noexcept;
  const Histogram& times() const noexcept { return times_; }

 private:
  static constexpr std::uint32_t kQuickBeforeSampling = 200;
  static constexpr std::uint32_t kOneIn = 32;

  static void add(CallStats::Direction& to, const serde::Preamble& preamble, std::size_t buffers) noexcept {
    // A chunk header on a byte stream, and its table.
    constexpr std::uint64_t kFraming = sizeof preamble + 16;
    to.payload_bytes += preamble.body_bytes;
    to.wire_bytes += kFraming + preamble.extension_bytes + preamble.body_bytes + 8 * buffers;
    ++to.messages_by_mode[static_cast<std::size_t>(preamble.mode)];
  }

  CallStats counts_;
  Histogram times_;
  std::uint32_t quick_in_a_row_ = 0;
  std::uint32_t dice_ = 0;
};

struct FunctionCounters {
  std::string function;
  Counters made;
  Counters served;
};

struct Timing;

class StatsByFunction {
 public:
  // It stays where it is for as long as the table lives. Past 1024 names, functions share one.
  FunctionCounters& of(std::uint64_t id, std::string_view name) {
    return last_ != nullptr && id == last_id_ ? *last_ : find(id, name);
  }

  void add(const StatsByFunction& other);
  // Only in a copy that is about to be read.
  void add_open_call(const Timing& timing, Counters FunctionCounters::*direction, core::Time now);
  std::map<std::string, FunctionStats> by_function() const;
  FunctionStats in_all() const;
  const std::unordered_map<std::uint64_t, FunctionCounters>& accounts() const noexcept { return accounts_; }

 private:
  [[gnu::noinline]] FunctionCounters& find(std::uint64_t id, std::string_view name);

  std::unordered_map<std::uint64_t, FunctionCounters> accounts_;
  std::uint64_t last_id_ = 0;
  FunctionCounters* last_ = nullptr;
};

// When a call began, and whether its time counts.
struct Timing {
  FunctionCounters* account = nullptr;
  // Unless it has a weight or is traced, this is the reading that its deadline needs anyway.
  core::Time start;
  std::uint32_t weight = 0;
};

}  // namespace tensorcall::rpc
