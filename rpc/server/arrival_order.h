// Requests are numbered as they are sent, but small ones overtake large ones. This tracks which are still
// under way, so that calls of a serial function can wait for them. Not thread-safe.
#pragma once

#include <cstdint>
#include <set>

#include <tensorcall/error.h>

namespace tensorcall::rpc {

class ArrivalOrder {
 public:
  // The request arrived or was withdrawn. Returns whether it has been cancelled. Throws if that cannot be.
  bool record(std::uint64_t id) {
    if (id != next_ || !cancelled_.empty()) return record_any(id);
    ++next_;
    return false;
  }
  // A cancellation is small, and may overtake its request.
  void on_cancellation(std::uint64_t id) {
    if (id < next_ ? missing_.contains(id) : id - next_ <= kMaxMissing) cancelled_.insert(id);
  }

  bool has_gap_before(std::uint64_t id) const noexcept { return !missing_.empty() && *missing_.begin() < id; }
  // No request up to this one is still under way.
  std::uint64_t last_complete() const noexcept { return (missing_.empty() ? next_ : *missing_.begin()) - 1; }

 private:
  static constexpr std::uint64_t kMaxMissing = std::uint64_t{1} << 20;

  [[gnu::cold]] bool record_any(std::uint64_t id) {
    if (id < next_ ? missing_.erase(id) == 0 : id - next_ > kMaxMissing - missing_.size()) {
      throw SerializationError("the peer sent a request twice, or far out of order");
    }
    for (; next_ <= id; ++next_) {
      if (next_ != id) missing_.insert(missing_.end(), next_);
    }
    return cancelled_.erase(id) != 0;
  }

  std::uint64_t next_ = 1;
  std::set<std::uint64_t> missing_;
  std::set<std::uint64_t> cancelled_;
};

}  // namespace tensorcall::rpc
