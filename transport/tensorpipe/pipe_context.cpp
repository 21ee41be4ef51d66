#include "transport/tensorpipe/pipe_context.h"

#include <tensorpipe/transport/listener.h>

namespace tensorcall::transport::pipes {
namespace {

namespace wires = tensorpipe::transport;

// A context closes its transports with itself, and these have other pipes.
class BorrowedLoop final : public wires::Context {
 public:
  explicit BorrowedLoop(std::shared_ptr<wires::Context> loop) noexcept : loop_(std::move(loop)) {}

  std::shared_ptr<wires::Connection> connect(std::string address) override { return loop_->connect(address); }
  std::shared_ptr<wires::Listener> listen(std::string address) override { return loop_->listen(address); }
  bool isViable() const override { return true; }
  const std::string& domainDescriptor() const override { return loop_->domainDescriptor(); }
  void setId(std::string /*id*/) override {}
  void close() override {}
  void join() override {}

 private:
  const std::shared_ptr<wires::Context> loop_;
};

// Takes one connection, or none if it has no listener. The channel calls it from its own loop.
class LaneDoor final : public wires::Listener {
 public:
  explicit LaneDoor(std::shared_ptr<wires::Listener> listener) noexcept : listener_(std::move(listener)) {}

  void accept(accept_callback_fn callback) override {
    if (!listener_ || std::exchange(is_used_, true)) return close();
    listener_->accept(std::move(callback));
  }
  std::string addr() const override { return listener_ ? listener_->addr() : std::string(); }
  void setId(std::string /*id*/) override {}
  void close() override { listener_.reset(); }

 private:
  std::shared_ptr<wires::Listener> listener_;
  bool is_used_ = false;
};

}  // namespace

PipeContext::PipeContext(BackEnd& back_end, int lanes, const std::string& host) : loops_(back_end.acquire()) {
  const auto loop = [&](std::size_t index) {
    return std::make_shared<BorrowedLoop>(loops_->contexts[index % loops_->contexts.size()]);
  };
  context_.registerTransport(0, back_end.name(), loop(0));
  if (lanes == 0) {
    context_.registerChannel(0, "basic", tensorpipe::channel::basic::create());
    return;
  }
  std::vector<std::shared_ptr<wires::Context>> loops;
  std::vector<std::shared_ptr<wires::Listener>> doors;
  for (int lane = 0; lane != lanes; ++lane) {
    loops.push_back(loop(lane));
    doors.push_back(
        std::make_shared<LaneDoor>(host.empty() ? nullptr : loops.back()->listen(any_port_of(host))));
  }
  context_.registerChannel(0, "mpt", tensorpipe::channel::mpt::create(std::move(loops), std::move(doors)));
}

std::string any_port_of(const std::string& host) {
  return host.find(':') == std::string::npos ? host + ":0" : "[" + host + "]:0";
}

}  // namespace tensorcall::transport::pipes
