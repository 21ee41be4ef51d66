#include "rpc/progress/polled_connection.h"

#include <sys/epoll.h>

namespace tensorcall::rpc {

PolledConnection::PolledConnection(const std::shared_ptr<Poller>& poller, std::weak_ptr<Source> source,
                                   std::unique_ptr<Connection> connection)
    : poller_(poller),
      token_(poller->add(std::move(source))),
      waker_([poller, token = token_] { poller->wake(token); }),
      connection_(std::move(connection)) {}

void PolledConnection::arm() {
  is_disarmed_ = false;
  apply(connection_->arm(waker_));
}

Connection::Wakeup PolledConnection::arm_for_caller() {
  is_disarmed_ = false;
  const Connection::Wakeup wakeup = connection_->arm(waker_);
  apply({});
  return wakeup;
}

void PolledConnection::on_wakeup(Source::Cause cause) {
  if (cause != Source::Cause::descriptor_ready) return;
  events_ = 0;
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

void PolledConnection::apply(const Connection::Wakeup& wakeup) {
  const std::uint32_t events = (wakeup.readable ? EPOLLIN : 0U) | (wakeup.writable ? EPOLLOUT : 0U);
  if (events != events_) {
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
