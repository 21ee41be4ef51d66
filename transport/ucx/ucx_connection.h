// A TCP connection that moves its frames to UCX once the peer is trusted (docs/ucx.md).
#pragma once

#include <functional>
#include <memory>
#include <string>

#include <tensorcall/options.h>
#include <tensorcall/transport.h>

#include "core/os/system.h"
#include "transport/ucx/session.h"

namespace tensorcall::transport::ucx {

class UcxConnection final : public Connection {
 public:
  UcxConnection(std::unique_ptr<Connection> tcp, bool has_dialled, Log log) noexcept
      : tcp_(std::move(tcp)), has_dialled_(has_dialled), log_(std::move(log)) {}

  bool send(Frame& frame, bool more) override {
    return is_trusted_ ? session().send(frame) : tcp_->send(frame, more);
  }
  bool flush(std::vector<Frame>& finished) override {
    return is_trusted_ ? session().flush(finished) : tcp_->flush(finished);
  }
  Step receive(Frame& frame, const Intake& intake) override {
    return is_trusted_ ? session().receive(frame, intake) : tcp_->receive(frame, intake);
  }
  void detach(std::uint64_t ticket) override {
    while (!detach_some(ticket)) {
    }
  }
  bool detach_some(std::uint64_t ticket) override {
    return is_trusted_ ? session().detach_some(ticket) : tcp_->detach_some(ticket);
  }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return is_trusted_ ? session().cancel(ticket, finished) : tcp_->cancel(ticket, finished);
  }
  Wakeup arm(const Waker& waker) override;
  void on_ready() override;
  void trim() override;
  void on_trusted() noexcept override { is_trusted_ = true; }
  void halt() noexcept override;

  Traffic traffic() const override { return session_ ? session_->traffic() : tcp_->traffic(); }
  std::vector<std::string> lanes() const override {
    return session_ ? session_->lanes() : std::vector<std::string>();
  }
  std::string local_host() const override { return tcp_->local_host(); }
  std::string remote_host() const override { return tcp_->remote_host(); }

 private:
  Session& session();
  int epoll();

  const std::unique_ptr<Connection> tcp_;
  const bool has_dialled_;
  const Log log_;
  // A connection has one descriptor for life. This one stands for the socket and for each worker in turn.
  core::Descriptor epoll_;
  std::uint32_t tcp_events_ = 0;
  bool is_trusted_ = false;
  std::unique_ptr<Session> session_;
};

}  // namespace tensorcall::transport::ucx
