// The calls of one link or of many, counted by function. Not thread-safe.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_map>

#include <tensorcall/stats.h>

#include "core/clock.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

// Durations in eight steps for each doubling, from 64 ns to an hour.
class Histogram {
 public:
  void add(Duration time, std::uint64_t weight) noexcept;
  void add(const Histogram& other) noexcept;
  CallStats::Latency summary() const noexcept;

 private:
  std::array<std::uint64_t, 36 * 8> counts_{};
  Duration longest_{};
};

// One function's calls in one direction.
class Tally {
 public:
  // Counts a call, and returns for how many calls its time will stand, or 0 if it is not to be timed. Two
  // readings of the clock are a twentieth of a small call, so only a function that is slow has all its calls
  // timed.
  std::uint32_t begin_call() noexcept {
    ++counts_.calls;
    return ++untimed_ < stride_ ? 0 : std::exchange(untimed_, 0);
  }
  [[gnu::noinline]] void add_time(Duration time, std::uint32_t weight);
  void add_error() noexcept { ++counts_.errors; }
  void add_sent(const serde::Preamble& preamble, std::size_t buffers) noexcept {
    add(counts_.sent, preamble, buffers);
  }
  void add_received(const serde::Preamble& preamble, std::size_t buffers) noexcept {
    add(counts_.received, preamble, buffers);
  }
  // Only in a copy that is about to be read.
  void add_open_call(Duration age) noexcept;

  void add(const Tally& other);
  CallStats stats() const noexcept;

 private:
  static void add(CallStats::Direction& to, const serde::Preamble& preamble, std::size_t buffers) noexcept {
    // A chunk header on a byte stream, and its table.
    constexpr std::uint64_t kFraming = sizeof preamble + 16;
    to.payload_bytes += preamble.body_bytes;
    to.wire_bytes += kFraming + preamble.extension_bytes + preamble.body_bytes + 8 * buffers;
    ++to.messages_by_mode[static_cast<std::size_t>(preamble.mode)];
  }

  CallStats counts_;
  std::unique_ptr<Histogram> times_;
  std::uint32_t untimed_ = 0;
  std::uint32_t stride_ = 1;
};

struct Account {
  std::string function;
  Tally made;
  Tally served;
};

class Ledger {
 public:
  // It stays where it is for as long as the ledger lives. Past 1024 names, functions share one.
  Account& of(std::uint64_t id, std::string_view name) {
    return last_ != nullptr && id == last_id_ ? *last_ : find(id, name);
  }

  void add(const Ledger& other);
  std::map<std::string, FunctionStats> by_function() const;
  FunctionStats in_all() const;

 private:
  [[gnu::noinline]] Account& find(std::uint64_t id, std::string_view name);

  std::unordered_map<std::uint64_t, Account> accounts_;
  std::uint64_t last_id_ = 0;
  Account* last_ = nullptr;
};

// When a call began, and whether its time counts.
struct Timing {
  Account* account = nullptr;
  // Unless it has a weight or is traced, this is the reading that its deadline needs anyway.
  core::Time start;
  std::uint32_t weight = 0;
};

}  // namespace tensorcall::rpc
