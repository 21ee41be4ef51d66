// One incoming call until its handler has run: decodes it and runs that.
#pragma once

#include <memory>

#include <tensorcall/frame.h>

#include "rpc/answer.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

class Request final : public Task {
 public:
  // `function` is null if none has the preamble's id.
  Request(std::shared_ptr<Link> link, Function* function, const serde::Preamble& preamble, Frame&& frame);

  Answer& answer() const noexcept { return *answer_; }

  // Queues the request behind those that it must follow.
  static void schedule(std::unique_ptr<Request> request);

  void run() noexcept override;
  bool shed() noexcept override;

 private:
  void serve();
  void end() noexcept;

  const detail::Ref<Answer> answer_;
  Function* const function_;
  const serde::Preamble preamble_;
  Frame frame_;
};

}  // namespace tensorcall::rpc
