// One incoming call: decodes it, runs its handler and sends the answer.
#pragma once

#include <memory>

#include <tensorcall/frame.h>

#include "core/clock.h"
#include "rpc/registry.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

class Link;

class Request final : public Task {
 public:
  // `function` is null if none has the preamble's id.
  Request(std::shared_ptr<Link> link, Function* function, const serde::Preamble& preamble, Frame&& frame);

  // Queues the request behind those that it must follow.
  static void schedule(std::unique_ptr<Request> request);

  void run() noexcept override;

 private:
  class Answer;

  void serve(Answer& answer);

  std::shared_ptr<Link> link_;
  Function* const function_;
  const serde::Preamble preamble_;
  Frame frame_;
  const core::Time deadline_;
};

}  // namespace tensorcall::rpc
