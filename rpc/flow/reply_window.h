// Back-pressure for replies: while a caller has too many of them unread, the callee starts no more of its
// requests. Both ends keep running totals, as for credit. Not thread-safe.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "rpc/flow/request_credit.h"

namespace tensorcall::rpc {

// The callee's end.
class ReplyWindow {
 public:
  // A caller that does not read gets no credit back, and each of its requests was charged this much.
  static constexpr std::uint64_t kCoveredByCredit = 1024;

  explicit ReplyWindow(std::uint64_t window) : window_(window) {}

  // Only functions that add much to a full window are paused, so that small calls go on beside large replies.
  void on_sent(std::uint64_t function, std::uint64_t bytes) {
    sent_ += share_of(window_, bytes);
    if (sent_ - read_ > window_ && bytes > kCoveredByCredit && !is_paused(function))
      paused_.push_back(function);
  }

  // Returns whether the paused functions may run again.
  bool on_receipt(std::uint64_t total) noexcept {
    read_ = std::clamp(total, read_, sent_);
    if (sent_ - read_ > window_) return false;
    paused_.clear();
    return true;
  }

  // A reply counts as no more than its `share_of` the window.
  std::int64_t unread() const noexcept { return static_cast<std::int64_t>(sent_ - read_); }
  bool has_paused() const noexcept { return !paused_.empty(); }
  bool is_paused(std::uint64_t function) const noexcept {
    return std::ranges::find(paused_, function) != paused_.end();
  }

 private:
  std::uint64_t window_;
  std::uint64_t sent_ = 0;
  std::uint64_t read_ = 0;
  std::vector<std::uint64_t> paused_;
};

// The caller's end.
class ReplyReceipts {
 public:
  explicit ReplyReceipts(std::uint64_t window = 0) : window_(window) {}

  // Returns the total to report, if that is due.
  std::optional<std::uint64_t> on_read(std::uint64_t bytes) noexcept {
    read_ += share_of(window_, bytes);
    if (read_ - told_ <= window_ / 4) return std::nullopt;
    return told_ = read_;
  }

 private:
  std::uint64_t window_;
  std::uint64_t read_ = 0;
  std::uint64_t told_ = 0;
};

}  // namespace tensorcall::rpc
