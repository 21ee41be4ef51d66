#include "rpc/server/ordered_requests.h"

#include <cassert>

#include "rpc/engine.h"

namespace tensorcall::rpc {

// Requests are scheduled under the lock, which keeps their order when several threads take turns at polling.
[[gnu::hot]] void OrderedRequests::admit(std::unique_ptr<Request> request) {
  const bool keeps_order =
      request->is_ordered() || (link_.engine().scheduler().runs_one_at_a_time() && !request->is_internal());
  keeps_order ? admit_in_order(std::move(request)) : Request::schedule(std::move(request));
  if (!overtakers_.empty()) release_overtakers();
}

void OrderedRequests::admit_in_order(std::unique_ptr<Request> request) {
  const std::uint64_t id = request->answer().id;
  if (!arrivals_.has_gap_before(id)) return line_up(std::move(request));
  overtakers_.emplace(id, std::move(request));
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
  assert(request->answer().position == nullptr && !arrivals_.has_gap_before(request->answer().id));
  if (!request->is_ordered() || request->is_internal() || request->skips_lines())
    return Request::schedule(std::move(request));
  auto* position = request->answer().position = new LinePosition{.lines = request->lines()};
  for (std::size_t i = 0; i != last_.size(); ++i) {
    if (position->lines[i] != 0)
      position->previous[i] = std::exchange(last_[i][position->lines[i]], position);
    if (position->previous[i] != nullptr) position->previous[i]->next[i] = position;
  }
  if (position->is_first() || request->answer().cancelled()) return schedule_with_subject(std::move(request));
  position->request = std::move(request);
}

void OrderedRequests::stop_waiting(Answer& cancelled) {
  reconsider(cancelled.id);
  if (cancelled.position == nullptr) return;
  if (cancelled.position->request) return schedule_with_subject(std::move(cancelled.position->request));
  link_.engine().turns().withdraw(cancelled.turns);
}

// The task keeps the link, since one-way calls still run once that has closed.
void OrderedRequests::schedule_with_subject(std::unique_ptr<Request> request) {
  if (request->find_subject()) return Request::schedule(std::move(request));
  const std::uint64_t id = request->answer().id;
  const ReferenceId subject = request->subject();
  lacking_subject_.emplace(id, std::move(request));
  link_.engine().references().when_settled(
      subject, detail::make_task(
                   [this, id, link = link_.shared_from_this()] { link->locked([&] { reconsider(id); }); }));
}

// One that is cancelled may leave from the middle.
void OrderedRequests::on_start(Request& request) {
  const std::unique_ptr<LinePosition> position(std::exchange(request.answer().position, nullptr));
  assert(!position->request && (position->is_first() || request.answer().cancelled()));
  for (std::size_t i = 0; i != last_.size(); ++i) {
    LinePosition* const previous = position->previous[i];
    if (previous != nullptr) previous->next[i] = position->next[i];
    if (LinePosition* const next = position->next[i]) {
      next->previous[i] = previous;
      if (next->is_first() && next->request) schedule_with_subject(std::move(next->request));
    } else if (previous != nullptr) {
      last_[i][position->lines[i]] = previous;
    } else if (position->lines[i] != 0) {
      last_[i].erase(position->lines[i]);
    }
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
