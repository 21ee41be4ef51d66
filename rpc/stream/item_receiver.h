// The caller's end of a stream: it puts the items in order, keeps them until they are taken, and tells the
// callee when to send more. The call ends once its reply and all items have come.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include <tensorcall/stream.h>

#include "rpc/client/call.h"

namespace tensorcall::rpc {

class ItemReceiver final : public detail::ItemSource {
 public:
  // Before the call is started. `wait_timeout` is for each wait for an item, unless the call has a timeout.
  ItemReceiver(detail::Ref<Call> call, Duration wait_timeout) noexcept;
  ~ItemReceiver() override;

  // Any thread may call these.

  const Call& call() const noexcept { return *call_; }
  Duration wait_timeout() const noexcept { return wait_timeout_; }
  Found take(Value& item) override;
  void wait() override;
  detail::Ref<detail::Pending> when_ready() override;
  void close() noexcept override;
  [[noreturn]] void reject(const std::exception& mismatch) const override;

  // These need the link's lock.

  void on_item(const serde::Preamble& preamble, Frame& frame, detail::Ref<MessageReferences> refs);
  // Whether the items that a reply counts have all come.
  bool is_complete(const serde::Preamble& reply) const noexcept {
    return reply.kind >= serde::Kind::reply && taken_ + ready_.size() >= reply.function;
  }
  void on_end() noexcept { wake(); }
  // About once a second in a shutdown, which would wait for ever for a stream that nobody reads.
  void expect_reader() noexcept { start_timeout(); }

 private:
  struct Item {
    serde::Preamble preamble;
    Frame frame;
    detail::Ref<MessageReferences> refs;
  };

  void pop(Item& item);
  detail::Ref<detail::Pending> add_signal();
  void start_timeout() noexcept;
  void stop_timeout() noexcept;
  void wake() noexcept;

  const detail::Ref<Call> call_;
  const Duration wait_timeout_;
  std::deque<Item> ready_;
  // Those that have overtaken a large one, by number.
  std::map<std::uint64_t, Item> early_;
  std::uint64_t taken_ = 0;
  // Since the last demand.
  std::uint64_t items_untold_ = 0;
  std::uint64_t bytes_untold_ = 0;
  // Its end has been taken, or it was closed.
  bool is_over_ = false;
  std::vector<detail::Ref<detail::Pending>> signals_;
};

}  // namespace tensorcall::rpc
