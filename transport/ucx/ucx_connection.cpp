#include "transport/ucx/ucx_connection.h"

#include <sys/epoll.h>

#include <tensorcall/error.h>

namespace tensorcall::transport::ucx {

Connection::Wakeup UcxConnection::arm(const Waker& waker) {
  const bool has_work = is_trusted_ && !in_context([&] { return session().arm(waker); });
  const Wakeup tcp = tcp_->arm(waker);
  if (tcp.now && session_) session_->expect_tcp();
  epoll_event event{.events = (tcp.readable ? EPOLLIN : 0U) | (tcp.writable ? EPOLLOUT : 0U)};
  if (event.events != 0 && event.events != tcp_events_) {
    core::check(
        ::epoll_ctl(epoll(), tcp_events_ == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD, tcp.descriptor, &event),
        "cannot watch the connection");
    tcp_events_ = event.events;
  }
  return {.now = has_work || tcp.now, .descriptor = epoll(), .readable = true};
}

void UcxConnection::on_ready() {
  tcp_->on_ready();
  if (session_) session_->expect_tcp();
}

void UcxConnection::trim() {
  tcp_->trim();
  if (session_) in_context([&] { return session_->trim(), true; });
}

void UcxConnection::halt() noexcept {
  try {
    if (session_) in_context([&] { return session_->close(), true; });
  } catch (const DeviceError&) {
    // The process is exiting, and its driver has let go.
    session_->close();
  }
  tcp_->halt();
}

void UcxConnection::use_context(InContext in_context) {
  if (in_context_) return;
  in_context_ = std::move(in_context);
  place_ = std::move(offered_place_);
}

Session& UcxConnection::session() {
  if (!session_) session_ = std::make_unique<Session>(*tcp_, has_dialled_, epoll(), log_, place_);
  return *session_;
}

int UcxConnection::epoll() {
  if (!epoll_)
    epoll_ = core::Descriptor(core::check(::epoll_create1(EPOLL_CLOEXEC), "cannot make an epoll set"));
  return epoll_.get();
}

}  // namespace tensorcall::transport::ucx
