// Flow control for the requests on one link. Both ends keep running totals, so that credit can ride on any
// message and a repeated or overtaken figure is harmless. Not thread-safe.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <optional>
#include <utility>

#include <tensorcall/frame.h>

namespace tensorcall::rpc {

// A request costs its bytes, and about what its bookkeeping takes.
inline std::uint64_t charge_for(const Frame& frame) noexcept { return frame.size() + 1024; }

// What it takes of a window. However large, it leaves a quarter to others, so that it neither waits for small
// calls nor holds them up. Two such never fit at once.
inline std::uint64_t share_of(std::uint64_t window, std::uint64_t charge) noexcept {
  return std::min(charge, window - window / 4);
}

// The caller's end.
class CreditAccount {
 public:
  explicit CreditAccount(std::uint64_t window = 0) : window_(window) {}

  std::uint64_t share(std::uint64_t charge) const noexcept { return share_of(window_, charge); }
  bool admits(std::uint64_t charge) const noexcept {
    assert(returned_ <= charged_);
    return charged_ - returned_ + share(charge) <= window_;
  }
  bool settled() const noexcept { return charged_ == returned_; }
  void spend(std::uint64_t charge) noexcept { charged_ += share(charge); }

  // Returns whether that was news.
  bool on_returned(std::uint64_t total) noexcept {
    if (total <= returned_) return false;
    returned_ = std::min(total, charged_);
    return true;
  }

  // Replies return credit for free, but one-way calls have none, so a blocked caller must ask. This is the
  // total to ask for so that `charge` fits, or nothing if an answer is due already. It asks for half the
  // window at least, which makes asking rare.
  std::optional<std::uint64_t> ask_for(std::uint64_t charge) noexcept {
    return ask_to_leave(std::min(window_ / 2, window_ - share(charge)));
  }
  std::optional<std::uint64_t> ask_for_all() noexcept { return ask_to_leave(0); }

 private:
  std::optional<std::uint64_t> ask_to_leave(std::uint64_t may_remain) noexcept {
    if (asked_ > returned_ || charged_ - returned_ <= may_remain) return std::nullopt;
    return asked_ = charged_ - may_remain;
  }

  std::uint64_t window_;
  std::uint64_t charged_ = 0;
  std::uint64_t returned_ = 0;
  std::uint64_t asked_ = 0;
};

// The callee's end.
class CreditReturn {
 public:
  void free(std::uint64_t charge) noexcept { freed_ += charge; }
  void on_asked(std::uint64_t total) noexcept { wanted_ = std::max(wanted_, total); }

  // The caller waits for credit that is free now.
  bool is_due() const noexcept { return told_ < wanted_ && wanted_ <= freed_; }
  bool has_news() const noexcept { return told_ != freed_; }
  // The total for the next preamble.
  std::uint64_t total() const noexcept { return freed_; }
  // A message with that total is sure to arrive.
  void mark_told() noexcept { told_ = freed_; }

 private:
  std::uint64_t freed_ = 0;
  std::uint64_t told_ = 0;
  std::uint64_t wanted_ = 0;
};

}  // namespace tensorcall::rpc
