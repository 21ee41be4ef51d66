#include "transport/tensorpipe/tensorpipe_transport.h"

#include "transport/tensorpipe/pipe_path.h"

namespace tensorcall::transport {
namespace {

class TensorPipeTransport final : public Transport {
 public:
  TensorPipeTransport(std::shared_ptr<Transport> tcp, std::shared_ptr<const pipes::Means> means) noexcept
      : tcp_(std::move(tcp)), means_(std::move(means)) {}

  std::string name() const override { return std::string(kTensorPipe); }

  std::unique_ptr<Listener> listen(const Endpoint& where, OnAccept on_accept) override {
    return tcp_->listen(where, [means = means_, on_accept](std::unique_ptr<Connection> line) {
      on_accept(std::make_unique<pipes::PipePath>(std::move(line), means, true));
    });
  }

  void connect(const Endpoint& where, OnConnect on_connect) override {
    tcp_->connect(where, [means = means_, on_connect](std::unique_ptr<Connection> line, Refusal refusal) {
      if (line) line = std::make_unique<pipes::PipePath>(std::move(line), means, false);
      on_connect(std::move(line), std::move(refusal));
    });
  }

 private:
  const std::shared_ptr<Transport> tcp_;
  const std::shared_ptr<const pipes::Means> means_;
};

}  // namespace

// Not its shared-memory transport, which keeps a core busy, nor its cma channel, which lets every process of
// the user trace this one. The transport "shm" is faster than both.
std::shared_ptr<Transport> make_tensorpipe_transport(std::shared_ptr<Transport> tcp,
                                                     std::function<void(LogLevel, std::string)> log) {
  const auto means = std::make_shared<pipes::Means>();
  means->log = std::move(log);
  if (const std::string absence = pipes::why_no_infiniband(); absence.empty()) {
    means->back_ends.push_back(std::make_unique<pipes::BackEnd>(pipes::infiniband()));
  } else {
    means->log(LogLevel::info, "TensorPipe cannot use ibv, and falls back to uv: " + absence);
  }
  means->back_ends.push_back(std::make_unique<pipes::BackEnd>(pipes::multiplexed_tcp()));
  return make_tensorpipe_transport(std::move(tcp), means);
}

std::shared_ptr<Transport> make_tensorpipe_transport(std::shared_ptr<Transport> tcp,
                                                     std::shared_ptr<const pipes::Means> means) {
  return std::make_shared<TensorPipeTransport>(std::move(tcp), std::move(means));
}

}  // namespace tensorcall::transport
