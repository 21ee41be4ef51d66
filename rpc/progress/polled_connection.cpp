#include "rpc/progress/polled_connection.h"

#include <sys/epoll.h>

namespace tensorcall::rpc {

PolledConnection::PolledConnection(const std::shared_ptr<Poller>& poller, std::weak_ptr<Pollable> source,
                                   std::unique_ptr<Connection> connection, transport::BulkRoutes routes)
    : poller_(poller),
      token_(poller->add(std::move(source))),
      waker_([poller, token = token_] { poller->wake(token); }),
      connection_(std::move(connection)),
      routes_(std::move(routes)) {}

void PolledConnection::arm() {
  is_disarmed_ = false;
  apply(connection_->arm(waker_));
}

Connection::Wakeup PolledConnection::arm_for_sleeper() {
  is_disarmed_ = false;
  const Connection::Wakeup wakeup = connection_->arm(waker_);
  Connection::Wakeup for_workers = wake_word_ ? wakeup : Connection::Wakeup();
  for_workers.now = false;
  apply(for_workers);
  return wakeup;
}

void PolledConnection::on_wakeup(Pollable::Cause cause) {
  if (cause != Pollable::Cause::descriptor_ready && cause != Pollable::Cause::hung_up) return;
  has_used_edge_ = true;
  has_hung_up_ = has_hung_up_ || cause == Pollable::Cause::hung_up;
  is_disarmed_ = false;
  connection_->on_ready();
}

std::unique_ptr<Connection> PolledConnection::release() noexcept {
  unlist();
  poller_->remove(token_);
  return std::move(connection_);
}

void PolledConnection::unlist() noexcept {
  if (descriptor_ >= 0) poller_->control(EPOLL_CTL_DEL, std::exchange(descriptor_, -1), 0, token_);
}

[[gnu::hot]] void PolledConnection::apply(const Connection::Wakeup& wakeup) {
  const std::uint32_t events =
      (wakeup.readable ? EPOLLIN | EPOLLRDHUP : 0U) | (wakeup.writable ? EPOLLOUT : 0U);
  // Setting the events again raises a new one for whatever is left. A short read leaves the end of a stream.
  const bool may_have_more = !wakeup.is_drained || wakeup.writable || has_hung_up_;
  if ((std::exchange(has_used_edge_, false) && may_have_more && events != 0) || events != events_) {
    const bool added = descriptor_ >= 0;
    poller_->control(added ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, added ? descriptor_ : wakeup.descriptor, events,
                     token_);
    if (!added) descriptor_ = wakeup.descriptor;
    events_ = events;
    frames_while_disarmed_ = 0;
  }
  if (wakeup.now) poller_->wake(token_);
}

}  // namespace tensorcall::rpc
