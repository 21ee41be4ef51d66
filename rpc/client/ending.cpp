#include "rpc/client/ending.h"

#include <fmt/core.h>

#include "rpc/link/link.h"
#include "rpc/stream/item_receiver.h"

namespace tensorcall::rpc {
namespace {

using detail::Ref;

// A call may be the last owner of its targets, and their deleters may block.
void release_after_unlock(Link& link, Ref<Call> call) {
  if (!call->destination) return link.release_after_unlock(std::move(call));
  link.after_unlock().tasks.push_back(detail::make_task([call = std::move(call)] {}));
}

}  // namespace

// Under the lock, so that a continuation is queued before the link can look idle.
[[gnu::hot]] void finish_call(Ref<Call> call) noexcept {
  Link& link = *call->link;
  assert(link.outgoing().in_flight().find(call->id) == nullptr);
  link.stats().on_call_end(*call, call->preamble.kind == serde::Kind::failure);
  if (call->has_listener()) link.ownership().end_lease();
  if (call->items != nullptr) call->items->on_end();
  if (call->destination) call->destination->on_end();
  call->finish();
  release_after_unlock(link, std::move(call));
}

void fail_call(Ref<Call> call, const std::string& what, bool may_have_run, const std::type_info& type,
               MakeError make_error) {
  Link& link = *call->link;
  const std::string message =
      fmt::format("the {}{} {}", call->is_one_way() ? "one-way " : "", call->describe(), what);
  if (call->is_one_way()) link.outgoing().one_ways().count_failures(1, message);
  if (link.tracer() != nullptr) link.stats().trace_failure(call->function, call->timing.start, type, what);
  link.stats().on_call_end(*call, true);
  link.after_unlock().frames.push_back(std::move(call->frame));
  call->refs = {};
  // On its own line, so that no temporary shares the text once another thread can see it.
  std::exception_ptr error = make_error(message, may_have_run);
  if (call->items != nullptr) call->items->on_end();
  if (call->destination) call->destination->on_end();
  call->fail(std::move(error));
  release_after_unlock(link, std::move(call));
}

void fail_as_lost(Ref<Call> call, const std::string& reason) {
  const bool was_sent = call->id != 0;
  fail_call<PeerLostError>(
      std::move(call), fmt::format("failed, and {}: {}", was_sent ? "may have run" : "was not sent", reason),
      was_sent);
}

std::string timed_out(const Call& call) {
  if (call.items == nullptr || call.timeout != kNoTimeout)
    return fmt::format("timed out after {:g} s", core::seconds(call.timeout));
  return fmt::format("timed out after {:g} s in which no item was taken",
                     core::seconds(call.items->wait_timeout()));
}

}  // namespace tensorcall::rpc
