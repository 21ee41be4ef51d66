// Decides whether a request may wait in the connection for more to share its write. Calls need the link's
// lock.
//
// It may while its thread drains its work. For a worker that is the queue of tasks. For a caller it is the
// results that its last wait has brought, if it makes a new call for each of them, as a pipeline does.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>

namespace tensorcall::rpc {

class WriteJoining {
 public:
  // Whether the peer has more to do than would be held back.
  bool is_peer_busy(std::size_t calls_in_flight) const noexcept {
    return calls_in_flight >= unflushed_ + std::max(unflushed_ + 1, kFewestAhead);
  }
  // Whether the caller is expected to make another call after this one.
  bool expects_another() const noexcept { return is_pipeline_ && calls_to_come_ > 1; }

  void on_request(bool has_joined) noexcept {
    unflushed_ = has_joined ? unflushed_ + 1 : 0;
    if (calls_to_come_ != 0) --calls_to_come_;
  }
  void on_flush() noexcept { unflushed_ = 0; }
  void on_reply() noexcept { ++replies_; }
  void on_wait_end() noexcept {
    is_pipeline_ = calls_to_come_ == 0;
    calls_to_come_ = std::exchange(replies_, 0);
  }

 private:
  static constexpr std::size_t kFewestAhead = 4;

  std::size_t unflushed_ = 0;
  std::size_t replies_ = 0;
  std::size_t calls_to_come_ = 0;
  // The caller has made all the calls that were expected of it the last time.
  bool is_pipeline_ = false;
};

}  // namespace tensorcall::rpc
