// A call that is made again when its peer cannot be reached. Each attempt is a Call of its own, on whichever
// link leads to the peer by then. Thread-safe.
#pragma once

#include <mutex>
#include <optional>

#include <tensorcall/detail/backoff.h>

#include "rpc/engine.h"

namespace tensorcall::rpc {

class RetriedCall final : public Call {
 public:
  // Takes what `encoded` has, and makes the first attempt.
  static detail::Ref<RetriedCall> start(Call& encoded, const Retry& retry, Engine::FindLink find_link);

  RetriedCall(Call& encoded, const Retry& retry, Engine::FindLink find_link);

  bool wait(Duration timeout) override;
  void abandon() noexcept override;
  bool cancel() noexcept override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  void attempt();
  void on_attempt_end();
  bool may_retry(const std::exception_ptr& error);
  void end(Lock& lock, std::exception_ptr error) noexcept;

  const Retry retry_;
  const Engine::FindLink find_link_;
  const std::int64_t retained_bytes_;

  std::mutex mutex_;
  Encoded request_;
  // Null between attempts.
  detail::Ref<Call> attempt_;
  int attempts_ = 0;
  detail::Backoff backoff_;
  // The last, unless an earlier one may have run and that one has not.
  std::exception_ptr error_;
  bool may_have_run_ = false;
  // Empty once it has ended.
  std::optional<Scheduler::Unfinished> unfinished_;
};

}  // namespace tensorcall::rpc
