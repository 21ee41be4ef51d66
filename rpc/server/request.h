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

  // Null if none has the preamble's id.
  const Function* function() const noexcept { return function_; }
  bool is_internal() const noexcept { return function_ != nullptr && function_->is_internal; }
  // Whether it must start after its sender's earlier requests have arrived.
  bool is_ordered() const noexcept { return function_ != nullptr && function_->options.serial; }
  bool is_serial() const noexcept { return is_ordered() && !is_internal(); }
  // Whether it is made through a reference that has no value yet, and is still wanted.
  bool lacks_subject() const;
  ReferenceId subject() const noexcept { return detail::ReferenceBody::in(refs_->subject).id; }
  bool makes(const ReferenceId& id) const noexcept { return answer_->maker && answer_->maker->id() == id; }

  // Queues the request behind those that it must follow.
  static void schedule(std::unique_ptr<Request> request);

  void run() noexcept override;
  bool shed() noexcept override;

 private:
  bool awaits_reader();
  bool awaits_subject();
  bool awaits_value_lock(std::shared_ptr<ValueLock> lock);
  void serve();
  [[gnu::cold]] void trace_queue(core::Tracer& tracer) const noexcept;
  void end() noexcept;

  const detail::Ref<Answer> answer_;
  Function* const function_;
  const serde::Preamble preamble_;
  Frame frame_;
  detail::Ref<MessageReferences> refs_;
};

}  // namespace tensorcall::rpc
