#include "rpc/waits/open_calls.h"

#include <algorithm>
#include <map>

#include <tensorcall/detail/internal_functions.h>

#include "rpc/engine.h"

namespace tensorcall::rpc {
namespace {

using HandlerStage = HandlerMarks::Stage;

// For each link. They bound the time under its lock, and the size of a report.
constexpr std::ptrdiff_t kMostStartedCalls = 1024;
constexpr std::ptrdiff_t kOldestQueuedCalls = 256;
constexpr std::ptrdiff_t kNewestQueuedCalls = 64;

// Leaves so many of the oldest and of the newest, in order.
template <class Item, class Order>
void keep_ends(std::vector<Item*>& items, std::ptrdiff_t oldest, std::ptrdiff_t newest, Order order) {
  if (std::ssize(items) > oldest + newest) {
    std::ranges::nth_element(items, items.begin() + oldest, {}, order);
    std::ranges::nth_element(items.begin() + oldest, items.end() - newest, items.end(), {}, order);
    items.erase(items.begin() + oldest, items.end() - newest);
  }
  std::ranges::sort(items, {}, order);
}

// The keys of the requests that are first in their lines, by the line's kind and id.
using LineHeads = std::map<std::pair<std::size_t, std::uint64_t>, std::uint64_t>;

void fill_unstarted(const Answer& answer, const LineHeads& heads, OpenCalls::Served& row) {
  if (answer.position != nullptr && answer.position->request) {
    row.state = OpenCalls::State::in_line;
    for (std::size_t i = 0; i != answer.position->lines.size(); ++i) {
      const auto head = heads.find({i, answer.position->lines[i]});
      if (head != heads.end() && head->second != row.key) row.blockers.push_back(head->second);
    }
  } else if (answer.link().incoming().lacks_subject(answer.id)) {
    row.state = OpenCalls::State::reference;
    row.wanted_reference = answer.subject;
  }
}

OpenCalls::Served row_for(const Answer& answer, const LineHeads& heads) {
  using State = OpenCalls::State;
  const HandlerMarks& marks = answer.marks;
  const HandlerStage stage = marks.stage.get();
  const Turns::Status turns = answer.link().engine().turns().status_of(answer.turns);
  OpenCalls::Served row{.key = answer.key(),
                        .function = answer.function_name(),
                        .caller = answer.caller(),
                        .since = std::max(answer.timing.start, marks.since.get()),
                        .wanted_turn = turns.wanted,
                        .held_turns = turns.held,
                        .made_reference = answer.maker ? answer.maker->id().hash() : 0};
  if (stage == HandlerStage::queued) {
    fill_unstarted(answer, heads, row);
  } else if (stage < HandlerStage::running) {
    row.state = State::batch;
    if (stage == HandlerStage::follows_batch) row.blockers.push_back(marks.other.get());
  } else if (stage == HandlerStage::returned) {
    row.state = State::deferred;
    row.loop = marks.loop.get();
  } else {
    row.thread = marks.thread.get();
    row.state = stage == HandlerStage::running         ? State::running
                : stage == HandlerStage::in_collective ? State::collective
                                                       : State::reference;
    if (stage == HandlerStage::awaits_value) row.wanted_reference = marks.other.get();
  }
  if (answer.items && answer.items->is_paused()) row.state = State::consumer;
  if (row.wanted_turn != nullptr) row.state = State::turn;
  return row;
}

}  // namespace

OpenCalls::OpenCalls(Engine& engine) {
  for (const auto& link : engine.open_links()) {
    link->locked([&] {
      add_made(link->outgoing().list());
      add_served(link->incoming().list());
    });
  }
  exhausted_places = engine.scheduler().exhausted_places();
  for (std::size_t i = 0; i != served.size(); ++i) by_key_[served[i].key] = i;
  find_blockers();
  find_nested_calls();
}

const OpenCalls::Served* OpenCalls::find(std::uint64_t key) const {
  const auto found = by_key_.find(key);
  return found != by_key_.end() ? &served[found->second] : nullptr;
}

void OpenCalls::add_made(std::vector<Call*> calls) {
  const auto awaited = [](const Call* call) -> const Call& { return call->whole ? *call->whole : *call; };
  std::erase_if(calls, [&](const Call* each) {
    const Call& call = awaited(each);
    const bool has_waiter = call.marks.thread.get() != 0 || call.marks.is_awaited.get() ||
                            (call.marks.handler.get() != 0 && call.has_listener());
    return !has_waiter || detail::is_internal(call.function);
  });
  keep_ends(calls, kMostStartedCalls, 0, [](const Call* call) { return call->timing.start; });
  for (const Call* call : calls) {
    const CallerMarks& marks = awaited(call).marks;
    made.push_back({.link = call->link,
                    .id = call->id,
                    .key = call->id != 0 ? call->link->stats().key_of_made(call->id) : 0,
                    .sequence = call->sequence,
                    .function = call->function,
                    .start = call->timing.start,
                    .thread = marks.thread.get(),
                    .handler = marks.handler.get(),
                    .is_awaited = call->is_blocking || marks.is_awaited.get()});
  }
}

void OpenCalls::add_served(std::vector<Answer*> answers) {
  LineHeads heads;
  std::vector<Answer*> started;
  std::vector<Answer*> queued;
  for (Answer* answer : answers) {
    if (answer->function() == nullptr || answer->function()->is_internal) continue;
    const HandlerStage stage = answer->marks.stage.get();
    // A one-way call is listed for as long as a ServedCall keeps it.
    if (answer->is_answered() && (stage == HandlerStage::returned || stage < HandlerStage::running)) continue;
    (stage == HandlerStage::queued ? queued : started).push_back(answer);
    for (std::size_t i = 0; answer->position != nullptr && i != answer->position->lines.size(); ++i) {
      if (answer->position->lines[i] != 0 && answer->position->previous[i] == nullptr)
        heads[{i, answer->position->lines[i]}] = answer->key();
    }
  }
  has_all_handlers = has_all_handlers && std::ssize(started) <= kMostStartedCalls;
  keep_ends(started, kMostStartedCalls, 0, &Answer::id);
  keep_ends(queued, kOldestQueuedCalls, kNewestQueuedCalls, &Answer::id);
  for (const std::vector<Answer*>* kept : {&started, &queued}) {
    for (const Answer* answer : *kept) served.push_back(row_for(*answer, heads));
  }
}

// The calls of a batch hold their turn together, and the batches that share one run one at a time.
void OpenCalls::find_blockers() {
  constexpr std::size_t kMostHolders = 8;
  std::unordered_map<const Turn*, std::vector<const Served*>> holders;
  std::unordered_map<std::uint64_t, std::uint64_t> makers;
  for (const Served& each : served) {
    if (each.made_reference != 0) makers[each.made_reference] = each.key;
    for (const Turn* turn : each.held_turns) {
      if (turn != nullptr && each.state != State::batch && holders[turn].size() < kMostHolders)
        holders[turn].push_back(&each);
    }
  }
  for (Served& each : served) {
    const bool awaits_batch = each.state == State::batch && each.blockers.empty();
    const Turn* const shared = each.held_turns[each.held_turns[0] != nullptr ? 0 : 1];
    for (const Served* holder : holders[awaits_batch ? shared : each.wanted_turn]) {
      if (holder != &each) each.blockers.push_back(holder->key);
    }
    if (const auto maker = makers.find(each.wanted_reference); maker != makers.end())
      each.blockers.push_back(maker->second);
  }
}

// A coroutine says what it awaits. Any other handler that answers later is taken to wait for those of its
// calls that have a continuation.
void OpenCalls::find_nested_calls() {
  std::unordered_map<ThreadId, Served*> by_thread;
  for (Served& each : served) {
    if (each.thread != 0) by_thread[each.thread] = &each;
  }
  for (std::size_t i = 0; i != made.size(); ++i) {
    const Made& call = made[i];
    if (const auto blocked = by_thread.find(call.thread); blocked != by_thread.end()) {
      blocked->second->calls.push_back(i);
    } else if (const auto maker = by_key_.find(call.handler); maker != by_key_.end()) {
      Served& handler = served[maker->second];
      if (handler.state == State::deferred && (call.is_awaited || (handler.loop == 0 && call.thread == 0)))
        handler.calls.push_back(i);
    }
  }
}

}  // namespace tensorcall::rpc
