// Starts one sender's requests in order where that matters: those that take the same turn, or all if handlers
// run one at a time. Each such request stands in a line for its function's turn, one for its object's, or
// both, and asks for its turns only once those ahead of it have started. So what waits here, for that or for
// a reference's value, holds up no other sender. Calls need the link's lock.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "rpc/server/arrival_order.h"
#include "rpc/server/request.h"

namespace tensorcall::rpc {

// That of one request, until it starts.
struct LinePosition final : detail::Recycled {
  bool is_first() const noexcept { return previous[0] == nullptr && previous[1] == nullptr; }

  // The ids of its two lines, or 0, and its neighbours in each.
  std::array<std::uint64_t, 2> lines{};
  std::array<LinePosition*, 2> previous{};
  std::array<LinePosition*, 2> next{};
  // Null once it has gone on to its turns.
  std::unique_ptr<Request> request;
};

class OrderedRequests {
 public:
  explicit OrderedRequests(Link& link) noexcept : link_(link) {}

  const ArrivalOrder& arrivals() const noexcept { return arrivals_; }

  bool lacks_subject(std::uint64_t id) const noexcept { return lacking_subject_.contains(id); }

  // Comes first for each request. Returns whether it has been cancelled, and throws if the peer cannot have
  // sent it.
  bool on_arrival(std::uint64_t id) { return arrivals_.record(id); }
  void on_cancellation(std::uint64_t id) { arrivals_.on_cancellation(id); }
  // Schedules a cancelled request that waits, so that it holds up no other and frees its credit.
  void stop_waiting(Answer& cancelled);
  // Schedules it, now or when its time has come.
  void admit(std::unique_ptr<Request> request);
  // The same for one that has no other ahead of it, but may be made through a reference that has no value
  // yet.
  void schedule_with_subject(std::unique_ptr<Request> request);
  void on_start(Request& request);
  void on_withdrawal(std::uint64_t id);
  // Takes those that wait for an earlier request, which can no longer come.
  void on_close(std::vector<std::unique_ptr<Task>>& dropped);

 private:
  // That request may have been waiting for a reference's value, and no longer be.
  void reconsider(std::uint64_t id);
  [[gnu::noinline]] void admit_in_order(std::unique_ptr<Request> request);
  [[gnu::cold]] void release_overtakers();
  void line_up(std::unique_ptr<Request> request);

  Link& link_;
  ArrivalOrder arrivals_;
  // Both are by id: small requests that have overtaken a large one on the way, and those that wait only for
  // their subject's value.
  std::map<std::uint64_t, std::unique_ptr<Request>> overtakers_;
  std::map<std::uint64_t, std::unique_ptr<Request>> lacking_subject_;
  // The end of each line.
  std::array<std::unordered_map<std::uint64_t, LinePosition*>, 2> last_;
};

}  // namespace tensorcall::rpc
