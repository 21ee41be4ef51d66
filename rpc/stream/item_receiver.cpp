#include "rpc/stream/item_receiver.h"

#include <cassert>

#include <fmt/core.h>

#include "rpc/engine.h"
#include "rpc/stream/item_window.h"

namespace tensorcall::rpc {

ItemReceiver::ItemReceiver(detail::Ref<Call> call, Duration wait_timeout) noexcept
    : call_(std::move(call)), wait_timeout_(wait_timeout) {
  call_->items = this;
}

// Once the call has ended, its link no longer looks at this.
ItemReceiver::~ItemReceiver() {
  if (call_->timing.account != nullptr) ItemReceiver::close();
}

detail::ItemSource::Found ItemReceiver::take(Value& item) {
  call_->lineage().require_own_process();
  Item next;
  Found found = Found::nothing_yet;
  bool takes_end = false;
  call_->link->locked([&] {
    if (!ready_.empty()) {
      found = Found::item;
      pop(next);
    } else if (is_over_ || call_->ready()) {
      found = Found::end;
      takes_end = !std::exchange(is_over_, true);
    }
  });
  if (takes_end) call_->take();
  try {
    if (found == Found::item) item = call_->decode(next.preamble, next.frame, next.refs.get());
  } catch (...) {
    close();
    throw;
  }
  return found;
}

// The demand leaves before the last item is used, so that the next ones travel meanwhile.
void ItemReceiver::pop(Item& item) {
  item = std::move(ready_.front());
  ready_.pop_front();
  ++taken_;
  if (call_->ready()) return;
  stop_timeout();
  bytes_untold_ += item.preamble.body_bytes;
  if (!ready_.empty() && ++items_untold_ < items_ahead(taken_) / 2 && bytes_untold_ < kBytesAhead / 4) return;
  items_untold_ = bytes_untold_ = 0;
  if (call_->link->connection()) call_->link->notify(serde::Kind::demand, call_->id, taken_);
}

void ItemReceiver::wait() {
  detail::Ref<detail::Pending> signal;
  call_->link->locked([&] { signal = add_signal(); });
  if (!signal || signal->ready()) return;
  const Scheduler::Waiting waiting;
  const CallerMarks::Blocked blocked(call_->marks);
  call_->link->wait(*signal, kNoTimeout);
}

detail::Ref<detail::Pending> ItemReceiver::when_ready() {
  detail::Ref<detail::Pending> signal;
  call_->link->locked([&] {
    call_->link->ownership().end_lease();
    signal = add_signal();
  });
  if (!signal) throw std::bad_alloc();
  return signal;
}

void ItemReceiver::close() noexcept {
  if (call_->lineage().forked()) return;
  std::deque<Item> dropped;
  std::map<std::uint64_t, Item> dropped_early;
  call_->link->locked([&] {
    is_over_ = true;
    dropped.swap(ready_);
    dropped_early.swap(early_);
  });
  call_->cancel();
}

void ItemReceiver::reject(const std::exception& mismatch) const {
  throw TypeError(fmt::format("the {} has an item of another type: {}", call_->describe(), mismatch.what()),
                  true);
}

void ItemReceiver::on_item(const serde::Preamble& preamble, Frame& frame,
                           detail::Ref<MessageReferences> refs) {
  if (is_over_) return call_->link->after_unlock().frames.push_back(std::move(frame));
  const std::uint64_t number = preamble.function;
  if (number < taken_ + ready_.size() || number - taken_ > items_ahead(taken_) || early_.contains(number))
    throw SerializationError("the peer sent an item twice, or too far ahead");
  call_->timing.account->made.add_received(preamble, frame.buffer_count());
  if (number != taken_ + ready_.size()) {
    early_.emplace(number, Item{preamble, std::move(frame), std::move(refs)});
    return;
  }
  ready_.push_back({preamble, std::move(frame), std::move(refs)});
  while (auto next = early_.extract(taken_ + ready_.size())) ready_.push_back(std::move(next.mapped()));
  assert(early_.empty() || early_.begin()->first > taken_ + ready_.size());
  wake();
}

detail::Ref<detail::Pending> ItemReceiver::add_signal() {
  if (signals_.empty()) stop_timeout();
  detail::Ref<detail::Pending> signal =
      signals_.emplace_back(detail::make_ref<detail::PendingResult<void>>(call_));
  !ready_.empty() || is_over_ || call_->ready() ? wake() : start_timeout();
  return signal;
}

void ItemReceiver::start_timeout() noexcept {
  if (wait_timeout_ == kNoTimeout || call_->deadline != core::kNever) return;
  call_->deadline = core::after(wait_timeout_);
  call_->link->engine().expect_deadline(CallStatuses::time_to_ask(call_->deadline, wait_timeout_));
}

void ItemReceiver::stop_timeout() noexcept {
  if (wait_timeout_ != kNoTimeout) call_->deadline = core::kNever;
}

void ItemReceiver::wake() noexcept {
  if (signals_.empty()) return;
  stop_timeout();
  for (const detail::Ref<detail::Pending>& signal : signals_) {
    if (signal->has_listener()) call_->link->ownership().end_lease();
    signal->finish();
  }
  signals_.clear();
}

}  // namespace tensorcall::rpc
