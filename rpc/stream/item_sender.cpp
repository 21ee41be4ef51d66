#include "rpc/stream/item_sender.h"

#include <cassert>

#include "rpc/engine.h"
#include "rpc/stream/item_window.h"
#include "transport/outgoing.h"

namespace tensorcall::rpc {
namespace {

// A larger item gains nothing by sharing a write.
constexpr std::uint64_t kWorthHolding = std::uint64_t{16} << 10;

}  // namespace

bool ItemSender::begin() noexcept {
  link_.locked([&] {
    int& open = link_.incoming().open_streams;
    has_begun_ = open < kMostStreams;
    open += has_begun_ ? 1 : 0;
  });
  return has_begun_;
}

// One that has references is not held, since its frame has yet to name them and may then be too large.
detail::AfterItem ItemSender::send(Encoded& item) {
  MessageReferences refs;
  refs.listed = std::move(item.references);
  if (!refs.listed.empty()) refs.encode(link_.engine().references(), nullptr, {}, item.preamble, item.frame);
  transport::check_outgoing(item.frame, link_.peer_intake());
  const std::uint64_t size = item.frame.size();
  auto next = detail::AfterItem::stop;
  link_.locked([&] {
    if (is_closed_ || !link_.connection()) return;
    assert(has_begun_ && taken_ + ahead_.size() == sent_ + held_.size());
    item.preamble.kind = serde::Kind::item;
    item.preamble.id = answer_.id;
    item.preamble.function = taken_ + ahead_.size();
    ahead_.push_back(size);
    bytes_ahead_ += size;
    link_.references().hold(serde::Kind::item_references_held, serde::item_id(item.preamble), refs);
    if (std::exchange(is_wanted_, false) || size > kWorthHolding || !refs.listed.empty()) {
      flush(true);
      transmit(item, false);
    } else {
      held_.push_back(std::move(item));
    }
    next = has_room() ? detail::AfterItem::go_on : detail::AfterItem::pause;
  });
  return next;
}

void ItemSender::when_room(std::unique_ptr<Task> trigger) noexcept {
  link_.locked([&] {
    on_room_ = std::move(trigger);
    if (is_closed_ || has_room()) fire(on_room_);
  });
}

void ItemSender::when_closed(std::unique_ptr<Task> trigger) noexcept {
  link_.locked([&] {
    on_closed_ = std::move(trigger);
    if (is_closed_) fire(on_closed_);
  });
}

void ItemSender::on_demand(std::uint64_t taken) {
  for (; taken_ < std::min(taken, sent_); ++taken_) {
    bytes_ahead_ -= ahead_.front();
    ahead_.pop_front();
  }
  is_wanted_ = held_.empty();
  forgotten_at_ = core::kNever;
  flush(false);
  if (has_room()) fire(on_room_);
}

void ItemSender::on_close() noexcept {
  is_closed_ = true;
  for (Encoded& item : std::exchange(held_, {})) link_.after_unlock().frames.push_back(std::move(item.frame));
  fire(on_closed_);
  fire(on_room_);
}

bool ItemSender::is_forgotten() noexcept {
  if (forgotten_at_ == core::kNever) forgotten_at_ = core::after(link_.engine().call_timeout());
  return core::Clock::now() >= forgotten_at_;
}

std::uint64_t ItemSender::finish() {
  link_.incoming().open_streams -= has_begun_ ? 1 : 0;
  assert(link_.incoming().open_streams >= 0);
  if (link_.connection()) flush(true);
  for (std::unique_ptr<Task>* trigger : {&on_room_, &on_closed_}) {
    if (*trigger) link_.after_unlock().tasks.push_back(std::move(*trigger));
  }
  return sent_;
}

bool ItemSender::has_room() const noexcept {
  return ahead_.size() < 2 || (ahead_.size() < items_ahead(taken_) && bytes_ahead_ < kBytesAhead);
}

void ItemSender::transmit(Encoded& item, bool more) {
  ++sent_;
  item.frame.ticket = link_.incoming().next_ticket();
  answer_.timing.account->served.add_sent(item.preamble, item.frame.buffer_count());
  link_.transmit(item.preamble, item.frame, more);
}

// `more` says that another frame follows at once.
void ItemSender::flush(bool more) {
  for (Encoded& item : held_) {
    transmit(item, more || &item != &held_.back());
    if (!item.frame.parts.empty()) link_.after_unlock().frames.push_back(std::move(item.frame));
  }
  held_.clear();
}

// A trigger may hold the last reference to the answer.
void ItemSender::fire(std::unique_ptr<Task>& trigger) noexcept {
  if (!trigger) return;
  trigger->run();
  link_.after_unlock().tasks.push_back(std::move(trigger));
}

}  // namespace tensorcall::rpc
