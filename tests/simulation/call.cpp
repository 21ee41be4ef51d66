#include "tests/simulation/call.h"

#include <fmt/core.h>

namespace tensorcall::simulation {

std::string describe(const Call& call) {
  std::string text =
      fmt::format("#{} ({} of {} from {} to {}, {}/{} bytes", call.id,
                  kStyleNames[static_cast<int>(call.style)], kFunctionNames[static_cast<int>(call.function)],
                  call.caller, call.target, call.request_bytes, call.reply_bytes);
  if (call.is_batched) text += ", batched";
  if (call.subject != nullptr) text += fmt::format(", on the value of #{}", call.subject->id);
  if (call.parent != nullptr) text += fmt::format(", within #{}", call.parent->id);
  if (call.may_time_out_at != kNever)
    text += fmt::format(", {} us", (call.may_time_out_at - call.start) / 1us);
  if (call.options.retry) text += call.options.retry->idempotent ? ", idempotent" : ", retried";
  return text + ")";
}

void fail(const std::string& kind, const Call& call, const std::string& what) {
  kernel::fail(fmt::format("{}: {} {}", kind, describe(call), what));
}

}  // namespace tensorcall::simulation
