// Keeps one sender's requests in order where that matters: those of a serial function, or all if handlers run
// one at a time. What waits here holds no turn, so it holds up no other sender. Calls need the link's lock.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "rpc/server/arrival_order.h"
#include "rpc/server/request.h"

namespace tensorcall::rpc {

class OrderedRequests {
 public:
  explicit OrderedRequests(Link& link) noexcept : link_(link) {}

  const ArrivalOrder& arrivals() const noexcept { return arrivals_; }

  // Comes first for each request. Throws if the peer cannot have sent it.
  void on_arrival(std::uint64_t id) { arrivals_.record(id); }
  // Schedules it, now or when its time has come.
  void admit(std::unique_ptr<Request> request);
  void on_withdrawal(std::uint64_t id);
  // A request that was waiting for a reference's value may no longer be.
  void reconsider();
  // For a serial function's request that has its turn. Moves from it and returns true if it must wait for the
  // peer to read, or behind an earlier one that has had to.
  bool holds_back(Request& request, bool must_wait);
  bool has_held_back() const noexcept { return !behind_reader_.empty(); }
  void resume_held_back();
  // Takes those that wait for an earlier request, which can no longer come.
  void on_close(std::vector<std::unique_ptr<Task>>& dropped);

 private:
  void release_overtakers();
  void pass_on(std::unique_ptr<Request> request);
  void watch(const Request& request);

  Link& link_;
  ArrivalOrder arrivals_;
  // Small requests that have overtaken a large one on the way, by id.
  std::map<std::uint64_t, std::unique_ptr<Request>> overtakers_;
  // By serial function. The first of each is made through a reference that has no value yet.
  std::map<const Function*, std::deque<std::unique_ptr<Request>>> behind_reference_;
  // By serial function and id. The first of each is null while it is queued for another turn.
  std::map<const Function*, std::map<std::uint64_t, std::unique_ptr<Request>>> behind_reader_;
};

}  // namespace tensorcall::rpc
