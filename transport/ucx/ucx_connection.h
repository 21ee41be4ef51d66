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

class UcxConnection final : public Connection, public DeviceCarrier {
 public:
  UcxConnection(std::unique_ptr<Connection> tcp, bool has_dialled, Log log) noexcept
      : tcp_(std::move(tcp)), has_dialled_(has_dialled), log_(std::move(log)) {}

  bool send(Frame& frame, bool more) override {
    return is_trusted_ ? in_context([&] { return session().send(frame); }) : tcp_->send(frame, more);
  }
  bool flush(std::vector<Frame>& finished) override {
    return is_trusted_ ? in_context([&] { return session().flush(finished); }) : tcp_->flush(finished);
  }
  Step receive(Frame& frame, const Intake& intake) override {
    return is_trusted_ ? in_context([&] { return session().receive(frame, intake); })
                       : tcp_->receive(frame, intake);
  }
  void detach(std::uint64_t ticket) override {
    while (!detach_some(ticket)) {
    }
  }
  bool detach_some(std::uint64_t ticket) override {
    return is_trusted_ ? in_context([&] { return session().detach_some(ticket); })
                       : tcp_->detach_some(ticket);
  }
  bool cancel(std::uint64_t ticket, std::vector<Frame>& finished) override {
    return is_trusted_ ? in_context([&] { return session().cancel(ticket, finished); })
                       : tcp_->cancel(ticket, finished);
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

  bool carries_device_memory() const noexcept override {
    return session_ && session_->carries_device_memory();
  }
  void place_with(Place place) override { offered_place_ = std::move(place); }
  void use_context(InContext in_context) override;

 private:
  // UCX calls the driver for as long as it has work on GPU memory, even to arm a worker.
  template <class Work>
  auto in_context(Work work) -> decltype(work()) {
    if (!in_context_) return work();
    decltype(work()) result{};
    in_context_([&] { result = work(); });
    return result;
  }

  Session& session();
  int epoll();

  const std::unique_ptr<Connection> tcp_;
  const bool has_dialled_;
  const Log log_;
  // A connection has one descriptor for life. This one stands for the socket and for each worker in turn.
  core::Descriptor epoll_;
  std::uint32_t tcp_events_ = 0;
  bool is_trusted_ = false;
  InContext in_context_;
  // The first becomes the second once there is a context.
  Place offered_place_;
  Place place_;
  std::unique_ptr<Session> session_;
};

}  // namespace tensorcall::transport::ucx
