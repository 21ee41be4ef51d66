#include "rpc/server/batcher.h"

#include <algorithm>

#include <fmt/core.h>

#include "rpc/engine.h"
#include "rpc/message/deadline.h"

namespace tensorcall::rpc {

struct Batcher::Group {
  struct Row {
    detail::Ref<Answer> call;
    detail::Values arguments;
  };

  bool fits(const Answer& call, const detail::Values& arguments, std::size_t first_stacked) const {
    const detail::Values& own = rows[0].arguments;
    if (first_stacked != stacked_from || arguments.size() != own.size()) return false;
    if (stacked_from != 0 && call.subject != rows[0].call->subject) return false;
    return std::equal(own.begin() + stacked_from, own.end(), arguments.begin() + stacked_from,
                      core::have_same_form);
  }

  const std::shared_ptr<Engine> engine;
  const std::size_t stacked_from;
  // Calls that share a turn may be in several batches, which must not overlap. Null if they take none.
  const std::shared_ptr<Strand> strand;
  std::vector<Row> rows;
  bool is_due = false;
  Scheduler::Unfinished unfinished{engine->scheduler().shared_from_this()};
};

// What the handler answers. It has the latest of its calls' deadlines.
class Batcher::GroupAnswer final : public Answer {
 public:
  GroupAnswer(std::vector<detail::Ref<Answer>> calls, std::shared_ptr<Strand> strand) noexcept
      : Answer(calls[0]->link().shared_from_this(), calls[0]->function(), preamble_for(calls), 0),
        calls_(std::move(calls)),
        strand_(std::move(strand)) {
    overload = calls_[0]->overload;
    for (const auto& call : std::span(calls_).subspan(1)) {
      call->marks.other.set(calls_[0]->key());
      call->marks.stage.set(HandlerMarks::Stage::follows_batch);
    }
  }
  ~GroupAnswer() override {
    GroupAnswer::refuse({.text = "the handler dropped its Responder without answering",
                         .type_name = "tensorcall::UsageError"});
  }

  Answer& listed() noexcept override { return *calls_[0]; }
  bool is_batch() const noexcept override { return true; }
  bool cancelled() const noexcept override {
    return std::ranges::all_of(calls_, [](const auto& call) { return call->cancelled(); });
  }

  void reply(const Value& result, detail::Guard /*guard*/) noexcept override {
    std::vector<Value> rows;
    try {
      rows = core::split(core::with_stable_tensors(result), calls_.size());
    } catch (const std::exception& error) {
      return refuse({.kind = Failure::Kind::serialization,
                     .text = fmt::format("it ran, but its result cannot be split: {}", error.what()),
                     .ran = true});
    }
    answer_each([&](Answer& call, std::size_t row) { call.reply_without_waiting(rows[row]); });
  }

  void refuse(const Failure& failure) noexcept override {
    answer_each([&](Answer& call, std::size_t /*row*/) { call.refuse(failure); });
  }

 private:
  static serde::Preamble preamble_for(const std::vector<detail::Ref<Answer>>& calls) noexcept {
    Duration latest{};
    for (const auto& call : calls)
      latest = std::max(latest, call->is_one_way() ? kNoTimeout : call->remaining());
    serde::Preamble preamble{.function = calls[0]->function_id()};
    set_time_left(preamble, latest);
    return preamble;
  }

  template <class Each>
  void answer_each(Each each) noexcept {
    if (!claim()) return;
    for (std::size_t row = 0; row != calls_.size(); ++row) {
      each(*calls_[row], row);
      calls_[row]->release_turns();
      if (calls_[row]->is_one_way()) calls_[row]->free_credit();
    }
    if (strand_) strand_->next(link().engine().scheduler(), false);
  }

  const std::vector<detail::Ref<Answer>> calls_;
  const std::shared_ptr<Strand> strand_;
};

void Batcher::add(Answer& call, detail::Values arguments, bool has_subject) {
  const std::size_t stacked_from = has_subject ? 1 : 0;
  if (call.items) throw WrongArgumentsError("it is batched, and so cannot be a stream");
  if (std::count_if(arguments.begin() + stacked_from, arguments.end(), core::has_rows) == 0)
    throw WrongArgumentsError("it is batched, and so needs a tensor or an array among its arguments");
  call.keep_credit();
  call.keep_turns();
  call.marks.stage.set(HandlerMarks::Stage::awaits_batch);
  Engine& engine = call.link().engine();
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Group> group = group_for(call, arguments, stacked_from);
  group->rows.push_back({detail::Ref<Answer>::to(call), std::move(arguments)});
  const std::size_t size = group->rows.size();
  const bool is_full = std::cmp_equal(size, limits_.max_size);
  if (is_full || limits_.max_wait == Duration::zero()) make_due(group);
  if (is_full) close(*group);
  if (size != 1 || group->is_due) return;
  lock.unlock();
  engine.run_at(core::after(limits_.max_wait), detail::make_task([this, weak = std::weak_ptr(group)] {
                  const auto waiting = weak.lock();
                  const std::lock_guard guard(mutex_);
                  if (waiting) make_due(waiting);
                }));
}

// Batches that share a turn run in the order in which they were opened. So a call joins none that is older
// than one with a call of its sender.
std::shared_ptr<Batcher::Group> Batcher::group_for(Answer& call, const detail::Values& arguments,
                                                   std::size_t stacked_from) {
  std::shared_ptr<Strand> strand = strand_for(call.turns);
  const auto is_of_sender = [&](const Group::Row& row) { return &row.call->link() == &call.link(); };
  const auto ends_search = [&](const std::shared_ptr<Group>& group) {
    return group->fits(call, arguments, stacked_from) ||
           (strand && group->strand == strand && std::ranges::any_of(group->rows, is_of_sender));
  };
  const auto found = std::find_if(open_.rbegin(), open_.rend(), ends_search);
  if (found != open_.rend() && (*found)->fits(call, arguments, stacked_from)) return *found;
  return open_.emplace_back(
      new Group{call.link().engine().shared_from_this(), stacked_from, std::move(strand)});
}

void Batcher::close(const Group& group) {
  const auto found = std::ranges::find(open_, &group, &std::shared_ptr<Group>::get);
  if (found == open_.end()) return;
  const auto is_ahead = [&](const auto& each) { return group.strand && each->strand == group.strand; };
  open_.erase(std::remove_if(open_.begin(), found, is_ahead), std::next(found));
}

// There is one for the function's turn, and otherwise one for each object.
std::shared_ptr<Strand> Batcher::strand_for(const TurnClaim& turns) {
  if (turns.empty()) return nullptr;
  std::erase_if(strands_, [](const auto& each) { return each.second.expired(); });
  std::weak_ptr<Strand>& known =
      strands_[turns.of_function != nullptr ? turns.of_function : turns.of_object.get()];
  std::shared_ptr<Strand> strand = known.lock();
  if (!strand) known = strand = std::make_shared<Strand>();
  return strand;
}

// It goes on taking calls until it has a thread, and the one before it has ended if that matters.
void Batcher::make_due(const std::shared_ptr<Group>& group) {
  for (const std::shared_ptr<Group>& each : open_) {
    if (group->is_due) return;
    if (each == group || (group->strand && each->strand == group->strand)) post(each);
  }
}

void Batcher::post(const std::shared_ptr<Group>& group) {
  if (std::exchange(group->is_due, true)) return;
  std::unique_ptr<Task> task = detail::make_task([this, group] { run(*group); });
  task->run_time = &run_time_;
  Scheduler& scheduler = group->engine->scheduler();
  group->strand ? group->strand->post(std::move(task), scheduler) : scheduler.post(std::move(task));
}

void Batcher::run(Group& group) noexcept {
  if (const std::lock_guard lock(mutex_); !open_.empty()) close(group);
  std::vector<detail::Ref<Answer>> calls;
  std::vector<Value> rows;
  for (auto& [call, arguments] : std::exchange(group.rows, {})) {
    if (call->cancelled()) {
      call->refuse({Failure::Kind::expired});
      call->free_credit();
      continue;
    }
    calls.push_back(std::move(call));
    rows.push_back(
        Value::tuple({std::make_move_iterator(arguments.begin()), std::make_move_iterator(arguments.end())}));
  }
  if (calls.empty()) return group.strand ? group.strand->next(group.engine->scheduler()) : void();

  const auto answer = detail::make_ref<GroupAnswer>(std::move(calls), group.strand);
  answer->run_handler([&] {
    const core::StackOnDevice* on_device =
        overload_.handler->is_python() ? nullptr : &group.engine->stack_on_device();
    detail::Values arguments;
    std::vector<Value> column(rows.size());
    for (std::size_t i = 0; i != rows[0].items().size(); ++i) {
      std::ranges::transform(rows, column.begin(), [&](const Value& row) { return row.items()[i]; });
      arguments.push_back(i < group.stacked_from ? column[0] : core::stack(column, on_device));
    }
    rows = column = {};
    const Answer::Serving serving(*answer);
    const HandlerMarks::Running running(answer->listed().marks, core::Clock::now());
    const core::TraceScope handling(answer->link().tracer(), core::Category::handler,
                                    answer->function_name());
    overload_.handler->invoke(arguments, *answer);
  });
}

}  // namespace tensorcall::rpc
