// One outgoing call, from the moment it is encoded until its result is taken. Its link's lock guards it until
// it is ready; after that it belongs to its future.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <tensorcall/detail/pending.h>
#include <tensorcall/frame.h>

#include "core/os/clock.h"
#include "rpc/client/destination.h"
#include "rpc/flow/call_order.h"
#include "rpc/references/message_references.h"
#include "rpc/stats/call_stats.h"
#include "rpc/waits/marks.h"
#include "serde/preamble.h"

namespace tensorcall::rpc {

class ItemReceiver;
class Link;

struct Call : detail::PendingReply {
  Call(std::shared_ptr<Link> link, std::string_view function) : link(std::move(link)), function(function) {}

  [[gnu::hot]] ~Call() override = default;

  bool wait(Duration timeout) override;
  void abandon() noexcept override;
  bool cancel() noexcept override;
  void execute(std::unique_ptr<detail::Task> task) noexcept override;
  Value take() override;
  [[noreturn]] void reject(const std::exception& mismatch) const override;

  // The same as `take`, for a caller that itself copies what has not arrived in the destination.
  Value take_as_received();
  // Its result, or one of its items. The references may be null.
  Value decode(const serde::Preamble& head, Frame& body, const MessageReferences* listed) const;

  // Posts an urgent task once the call has ended, in the place of a continuation.
  void on_end(std::unique_ptr<Task> task) noexcept;
  // After that. Null if it has its result.
  std::exception_ptr find_error() const noexcept;

  bool is_one_way() const noexcept { return preamble.kind == serde::Kind::one_way; }
  // The calls that share a queue in the backlog, and an overdraft.
  std::uint64_t queue() const noexcept { return queue_of(preamble.function, subject, is_for_method); }
  // When to ask the callee for its status.
  core::Time time_to_ask() const noexcept;
  core::Time next_check(core::Time now) const noexcept {
    return time_to_ask() > now ? time_to_ask() : deadline;
  }
  // Such as "call of 'add' on rank 1 (worker1)".
  [[gnu::cold]] std::string describe() const;

  const std::shared_ptr<Link> link;
  const std::string function;
  Duration timeout = kNoTimeout;
  core::Time deadline = core::kNever;

  // The request until it goes to the connection, and later the reply.
  serde::Preamble preamble;
  Frame frame;
  // Null unless that has references.
  detail::Ref<MessageReferences> refs;

  Timing timing;
  CallerMarks marks;
  // Null unless it is an attempt of that call, which lives for as long as this is open.
  const Call* whole = nullptr;
  // 0 while the call is in the backlog.
  std::uint64_t id = 0;
  // Until the call is submitted, only that for its relayed bytes.
  std::uint64_t charge = 0;
  // Counts the calls that have been in the backlog.
  std::uint64_t sequence = 0;
  // The hashes of the reference through which it is made and of the one whose value it makes, or 0.
  std::uint64_t subject = 0;
  std::uint64_t result = 0;
  // Null unless it is a stream. It is not used once the call has ended.
  ItemReceiver* items = nullptr;
  // Null unless the caller has lent tensors for the result.
  std::unique_ptr<Destination> destination;
  // Its subject is an actor's handle.
  bool is_for_method = false;
  // A handler or continuation is blocked until the call ends.
  bool nested = false;
  // It enters even a full backlog.
  bool is_always_accepted = false;
  // Its caller leaves all of the request's memory alone for as long as it waits.
  bool is_blocking = false;
  // Its caller goes on at once, and may then change the request's memory.
  bool may_change = false;
  // For the backlog or for the peer. It has not been copied, and must fail even if there is room by now.
  bool is_too_large = false;
  // The connection has not handed the request back yet.
  bool held = false;
  // Its reply or its deadline has come before that, and it ends once the request has been copied.
  bool is_detaching = false;
  // The request refers to memory that only the caller keeps alive or unchanged.
  bool borrows = false;
  // For the table of calls in flight, and then for the list of finished ones.
  Call* next = nullptr;
};

}  // namespace tensorcall::rpc
