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
    line_up(std::move(request));
  }
  release_overtakers();
}

void OrderedRequests::on_withdrawal(std::uint64_t id) {
  arrivals_.record(id);
  release_overtakers();
}

void OrderedRequests::release_overtakers() {
  while (!overtakers_.empty() && !arrivals_.has_gap_before(overtakers_.begin()->first))
    line_up(std::move(overtakers_.extract(overtakers_.begin()).mapped()));
}

void OrderedRequests::line_up(std::unique_ptr<Request> request) {
  if (!request->is_ordered() || request->is_internal() || skips_lines(*request))
    return Request::schedule(std::move(request));
  auto* place = request->place = new PlaceInLine{.lines = request->lines()};
  for (std::size_t i = 0; i != last_.size(); ++i) {
    PlaceInLine* ahead = place->lines[i] != 0 ? std::exchange(last_[i][place->lines[i]], place) : nullptr;
    if (ahead == nullptr) continue;
    ahead->next[i] = place;
    ++place->lines_with_others_ahead;
  }
  if (place->lines_with_others_ahead == 0) return on_first(std::move(request));
  place->request = std::move(request);
}

// Those ahead of it would be waiting for it. A call that has been retried may come after a use of its own
// result, and one may come from within a call on its own object.
bool OrderedRequests::skips_lines(const Request& request) const {
  const auto& maker = request.answer().maker;
  return (maker && last_[1].contains(maker->id().hash())) || request.reenters();
}

// The task keeps the link, since one-way calls still run once that has closed.
void OrderedRequests::on_first(std::unique_ptr<Request> request) {
  if (request->find_subject()) return Request::schedule(std::move(request));
  const std::uint64_t id = request->answer().id;
  const ReferenceId subject = request->subject();
  lacking_subject_.emplace(id, std::move(request));
  link_.engine().references().when_settled(
      subject, detail::make_task(
                   [this, id, link = link_.shared_from_this()] { link->locked([&] { reconsider(id); }); }));
}

void OrderedRequests::on_start(Request& request) {
  const std::unique_ptr<PlaceInLine> place(std::exchange(request.place, nullptr));
  for (std::size_t i = 0; i != last_.size(); ++i) {
    PlaceInLine* next = place->next[i];
    if (next == nullptr && place->lines[i] != 0) last_[i].erase(place->lines[i]);
    if (next != nullptr && --next->lines_with_others_ahead == 0) on_first(std::move(next->request));
  }
}

void OrderedRequests::reconsider(std::uint64_t id) {
  const auto found = lacking_subject_.find(id);
  if (found != lacking_subject_.end() && found->second->find_subject())
    Request::schedule(std::move(lacking_subject_.extract(found).mapped()));
}

void OrderedRequests::on_close(std::vector<std::unique_ptr<Task>>& dropped) {
  for (auto& [id, request] : std::exchange(overtakers_, {})) dropped.push_back(std::move(request));
  for (auto next = lacking_subject_.begin(); next != lacking_subject_.end();) reconsider(next++->first);
}

}  // namespace tensorcall::rpc
