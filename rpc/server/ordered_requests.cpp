#include "rpc/server/ordered_requests.h"

#include "rpc/engine.h"

namespace tensorcall::rpc {

// Requests are scheduled under the lock, which keeps their order when several threads take turns at polling.
void OrderedRequests::admit(std::unique_ptr<Request> request) {
  const std::uint64_t id = request->answer().id;
  const bool keeps_order =
      request->is_ordered() || (link_.engine().scheduler().runs_one_at_a_time() && !request->is_internal());
  if (keeps_order && arrivals_.has_gap_before(id)) {
    overtakers_.emplace(id, std::move(request));
  } else {
    pass_on(std::move(request));
  }
  release_overtakers();
}

void OrderedRequests::on_withdrawal(std::uint64_t id) {
  arrivals_.record(id);
  release_overtakers();
}

void OrderedRequests::release_overtakers() {
  while (!overtakers_.empty() && !arrivals_.has_gap_before(overtakers_.begin()->first))
    pass_on(std::move(overtakers_.extract(overtakers_.begin()).mapped()));
}

void OrderedRequests::pass_on(std::unique_ptr<Request> request) {
  if (!request->is_serial()) return Request::schedule(std::move(request));
  const auto queue = behind_reference_.find(request->function());
  if (queue == behind_reference_.end()) {
    if (!request->lacks_subject()) return Request::schedule(std::move(request));
    watch(*request);
  } else if (request->makes(queue->second.front()->subject())) {
    // It has been retried, and so comes after a use of its own result.
    return Request::schedule(std::move(request));
  }
  behind_reference_[request->function()].push_back(std::move(request));
}

void OrderedRequests::reconsider() {
  for (auto& [function, queue] : behind_reference_) {
    if (queue.front()->lacks_subject()) continue;
    do {
      Request::schedule(std::move(queue.front()));
      queue.pop_front();
    } while (!queue.empty() && !queue.front()->lacks_subject());
    if (!queue.empty()) watch(*queue.front());
  }
  std::erase_if(behind_reference_, [](const auto& each) { return each.second.empty(); });
}

// The task keeps the link, since one-way calls still run once that has closed.
void OrderedRequests::watch(const Request& request) {
  link_.engine().references().when_settled(
      request.subject(),
      detail::make_task([this, link = link_.shared_from_this()] { link->locked([&] { reconsider(); }); }));
}

bool OrderedRequests::holds_back(Request& request, bool must_wait) {
  auto& line = behind_reader_[request.function()];
  const auto place = line.try_emplace(request.answer().id).first;
  if (must_wait || place != line.begin()) {
    request.answer().release_value();
    place->second = std::make_unique<Request>(std::move(request));
    return true;
  }
  line.erase(place);
  if (line.empty()) {
    behind_reader_.erase(request.function());
  } else if (std::unique_ptr<Request>& next = line.begin()->second) {
    Request::schedule(std::move(next));
  }
  return false;
}

void OrderedRequests::resume_held_back() {
  for (auto& [function, line] : behind_reader_) {
    if (std::unique_ptr<Request>& first = line.begin()->second) Request::schedule(std::move(first));
  }
}

void OrderedRequests::on_close(std::vector<std::unique_ptr<Task>>& dropped) {
  for (auto& [id, request] : std::exchange(overtakers_, {})) dropped.push_back(std::move(request));
  reconsider();
}

}  // namespace tensorcall::rpc
