// One incoming call until its handler has run: decodes it and runs that.
#pragma once

#include <memory>

#include <tensorcall/frame.h>

#include "core/trace/tracer.h"
#include "rpc/references/message_references.h"
#include "rpc/server/answer.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

class Request final : public Task {
 public:
  // `function` is null if none has the preamble's id, and `refs` if there are no references.
  Request(std::shared_ptr<Link> link, Function* function, const serde::Preamble& preamble, Frame&& frame,
          detail::Ref<MessageReferences> refs);

  Answer& answer() const noexcept { return *answer_; }

  bool is_internal() const noexcept { return function_ != nullptr && function_->is_internal; }
  bool is_batched() const noexcept { return answer_->overload != nullptr && answer_->overload->batcher; }
  // Whether it must start after its sender's earlier requests have arrived.
  bool is_ordered() const noexcept { return lines_[0] != 0 || lines_[1] != 0; }
  // The ids of its function's turn and of its object, or 0 where its order does not matter.
  const std::array<std::uint64_t, 2>& lines() const noexcept { return lines_; }
  ReferenceId subject() const noexcept { return detail::ReferenceBody::in(refs_->subject).id; }
  // Returns false if it is made through a reference that has no value yet, and is still wanted.
  bool find_subject() { return !has_subject() || subject_ || look_up_subject(); }
  // Whether those ahead of it in its lines may be waiting for it.
  bool skips_lines() const;

  // Posts it, once it has its turns if it is in line.
  static void schedule(std::unique_ptr<Request> request);
  // For one that is put off after it was posted.
  void give_up_turns() noexcept;

  void run() noexcept override;
  bool shed() noexcept override;

 private:
  bool has_subject() const noexcept { return refs_ && !refs_->subject.is_none(); }
  [[gnu::noinline]] bool look_up_subject();
  bool is_put_off();
  template <class MakeTask>
  [[gnu::noinline]] bool awaits_turns(MakeTask make_task);
  void claim_turns();
  void serve();
  [[gnu::cold]] Failure describe_no_handler() const;
  [[gnu::cold]] void trace_queue(core::Tracer& tracer) const noexcept;

  detail::Ref<Answer> answer_;
  Function* const function_;
  const serde::Preamble preamble_;
  Frame frame_;
  detail::Ref<MessageReferences> refs_;
  std::array<std::uint64_t, 2> lines_{};
  std::optional<Outcome> subject_;
  bool has_turns_ = false;
};

}  // namespace tensorcall::rpc
