// The callee's end of a stream. An item leaves at once if the consumer has asked for more since the last one.
// Otherwise a small one is held back until it asks, as in Nagle's algorithm, and then all leave in one write.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include <tensorcall/served_call.h>

#include "core/os/clock.h"
#include "rpc/message/encoded.h"
#include "rpc/message/failure.h"
#include "rpc/progress/task_queue.h"

namespace tensorcall::rpc {

class Answer;
class Link;

class ItemSender {
 public:
  ItemSender(Link& link, Answer& answer) noexcept : link_(link), answer_(answer) {}

  // These are for the generator, and take the link's lock.

  // Returns false if the caller has too many streams open.
  bool begin() noexcept;
  bool has_begun() const noexcept { return has_begun_; }
  // The item must own its memory. Throws if the peer cannot take it.
  detail::AfterItem send(Encoded& item);
  // Both run a task that `only_posts_others`: once there is room or the consumer has gone, and once that has
  // gone. A stream that has ended runs neither.
  void when_room(std::unique_ptr<Task> trigger) noexcept;
  void when_closed(std::unique_ptr<Task> trigger) noexcept;

  // Of an item that could not be sent.
  std::optional<Failure> failure;

  // These need the link's lock.

  bool is_paused() const noexcept { return on_room_ != nullptr; }
  void on_demand(std::uint64_t taken);
  void on_close() noexcept;
  // About once a second while the agent drains. Returns whether the consumer has asked for nothing for as
  // long as a call may take.
  bool is_forgotten() noexcept;
  // Comes before the reply. Returns how many items there have been.
  std::uint64_t finish();

 private:
  bool has_room() const noexcept;
  void transmit(Encoded& item, bool more);
  void flush(bool more);
  void fire(std::unique_ptr<Task>& trigger) noexcept;

  Link& link_;
  Answer& answer_;
  std::uint64_t sent_ = 0;
  std::uint64_t taken_ = 0;
  // The sizes of the items that have not been taken, and their sum.
  std::deque<std::uint64_t> ahead_;
  std::uint64_t bytes_ahead_ = 0;
  std::vector<Encoded> held_;
  core::Time forgotten_at_ = core::kNever;
  bool has_begun_ = false;
  bool is_wanted_ = true;
  bool is_closed_ = false;
  std::unique_ptr<Task> on_room_;
  std::unique_ptr<Task> on_closed_;
};

}  // namespace tensorcall::rpc
