#include "transport/ucx/ucx_transport.h"

#include "transport/ucx/library.h"
#include "transport/ucx/ucx_connection.h"

namespace tensorcall::transport {
namespace {

class UcxTransport final : public Transport {
 public:
  UcxTransport(std::shared_ptr<Transport> tcp, ucx::Log log) noexcept
      : tcp_(std::move(tcp)), log_(std::move(log)) {}

  std::string name() const override { return std::string(kUcx); }

  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override {
    return tcp_->listen(where, [log = log_, on_accept](std::unique_ptr<Connection> tcp) {
      on_accept(std::make_unique<ucx::UcxConnection>(std::move(tcp), false, log));
    });
  }

  void connect(const Endpoint& where, OnConnect on_connect) override {
    tcp_->connect(where, [log = log_, on_connect](std::unique_ptr<Connection> tcp, Refusal refusal) {
      if (tcp) tcp = std::make_unique<ucx::UcxConnection>(std::move(tcp), true, log);
      on_connect(std::move(tcp), std::move(refusal));
    });
  }

 private:
  const std::shared_ptr<Transport> tcp_;
  const ucx::Log log_;
};

}  // namespace

void load_ucx() { ucx::api(); }

std::shared_ptr<Transport> make_ucx_transport(std::shared_ptr<Transport> tcp,
                                              std::function<void(LogLevel, std::string)> log) {
  return std::make_shared<UcxTransport>(std::move(tcp), std::move(log));
}

}  // namespace tensorcall::transport
