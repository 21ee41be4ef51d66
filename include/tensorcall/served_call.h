// What a handler can learn about the call that it serves.
#pragma once

#include <cstdint>
#include <exception>
#include <utility>

#include <tensorcall/detail/export.h>
#include <tensorcall/detail/lineage.h>
#include <tensorcall/detail/pending.h>
#include <tensorcall/detail/ref.h>
#include <tensorcall/options.h>
#include <tensorcall/value.h>

namespace tensorcall {
namespace detail {

// What keeps a result's tensors from changing until it has been written.
enum class Guard : std::uint8_t {
  none,    // nothing does, so what others can reach is copied first
  sender,  // the thread that replies does, and waits until then
};

// What a generator does after an item.
enum class AfterItem : std::uint8_t { go_on, pause, stop };

// A call that is being served. The first answer counts. If the last reference goes without one, the caller
// gets an error. In a forked child, none of that does anything.
class TENSORCALL_API Invocation : public Counted {
 public:
  virtual void reply(const Value& result, Guard guard) noexcept = 0;
  virtual void fail(const std::exception_ptr& error) noexcept = 0;

  // Before the handler returns: its turns last until the call is answered.
  virtual void keep_turns() noexcept = 0;

  // For a generator, which ends its stream with an empty reply. The first returns false, and fails the call,
  // unless the caller has asked for a stream. `pause` gives the turns up, and posts its task once it has them
  // again and the consumer has made room or has gone.
  virtual bool begin_stream() noexcept = 0;
  virtual AfterItem send_item(const Value& item) noexcept = 0;
  virtual void pause(std::unique_ptr<Task> resume) noexcept = 0;

  virtual bool cancelled() const noexcept = 0;
  virtual Duration remaining() const noexcept = 0;
  virtual int caller() const noexcept = 0;

  const Lineage& lineage() const noexcept { return lineage_; }

 private:
  const Lineage lineage_;
};

}  // namespace detail

// The call that a handler is serving. Any thread may use it, also after the handler has returned. While you
// keep one, the caller is not told of a Responder that was dropped without an answer.
class TENSORCALL_API ServedCall {
 public:
  // The call whose handler runs on this thread. A coroutine must ask before it first suspends. Throws
  // UsageError if there is none.
  static ServedCall current();

  // True once nobody will take the result: the call was cancelled, its deadline has passed, its connection is
  // lost, or this agent is leaving. A handler is never stopped, so one that runs long should ask.
  bool cancelled() const noexcept { return invocation_->cancelled(); }
  // The time until the deadline, to within 20 ms. It is zero after the deadline, and kNoTimeout without one.
  Duration remaining() const noexcept { return invocation_->remaining(); }
  // The rank that made the call, or -1 for a client.
  int caller() const noexcept { return invocation_->caller(); }

 private:
  explicit ServedCall(detail::Ref<detail::Invocation> invocation) noexcept
      : invocation_(std::move(invocation)) {}

  detail::Ref<detail::Invocation> invocation_;
};

}  // namespace tensorcall
