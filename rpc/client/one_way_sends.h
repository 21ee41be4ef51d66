// What has become of a link's one-way calls, whose failures are logged and counted. Calls need the link's
// lock.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>

#include "rpc/client/call.h"

namespace tensorcall::rpc {

class OneWaySends {
 public:
  explicit OneWaySends(Link& link) noexcept : link_(link) {}

  // Those that have been given to the connection so far.
  std::uint64_t dispatched() const noexcept { return dispatched_; }
  std::uint64_t unconfirmed() const noexcept { return dispatched_ - std::min(confirmed_, dispatched_); }

  void on_dispatch(const Call& call);
  void on_withdrawal() noexcept { --dispatched_; }
  // So many have arrived in all.
  void confirm(std::uint64_t total) noexcept;
  void on_failure(const serde::Preamble& preamble, const Frame& frame);
  void on_close(const std::string& reason);
  void count_failures(std::uint64_t count, std::string warning);

 private:
  Link& link_;
  std::uint64_t dispatched_ = 0;
  std::uint64_t confirmed_ = 0;
  // For the log line when one of them fails.
  std::unordered_map<std::uint64_t, std::string> names_;
};

}  // namespace tensorcall::rpc
