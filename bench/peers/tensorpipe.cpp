// TensorPipe at its fastest: buffers are reused, and each step starts from the previous one's callback, so
// no application thread has to be woken. The bytes go either as a tensor, through a channel, or as a payload,
// through the transport itself. Neither is the faster at every size, so both are measured.
#include <exception>
#include <future>
#include <memory>
#include <stdexcept>

#include <tensorpipe/tensorpipe.h>

#include "bench/harness/harness.h"

namespace tensorcall::bench {
namespace {

namespace tp = tensorpipe;

enum class Link { shm_cma, uv_basic, uv_mpt };
enum class Carrier { tensor, payload };

// As PyTorch sets it up, but with fewer lanes than its 16, which are slower on few cores.
std::shared_ptr<tp::channel::Context> multiplexed() {
  const std::vector lanes = {tp::transport::uv::create(), tp::transport::uv::create()};
  return tp::channel::mpt::create(lanes, {lanes[0]->listen("127.0.0.1"), lanes[1]->listen("127.0.0.1")});
}

// One end of a pipe, with the memory it sends from and receives into. Once connected, it runs on
// TensorPipe's threads, one callback at a time.
class Endpoint {
 public:
  Endpoint(Link link, Carrier carrier, std::size_t bytes)
      : link_(link), carrier_(carrier), outgoing_(bytes), incoming_(bytes) {
    if (link == Link::shm_cma) {
      context_.registerTransport(0, "shm", tp::transport::shm::create());
      context_.registerChannel(0, "cma", tp::channel::cma::create());
    } else {
      context_.registerTransport(0, "uv", tp::transport::uv::create());
      context_.registerChannel(0, "channel",
                               link == Link::uv_mpt ? multiplexed() : tp::channel::basic::create());
    }
  }
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  // Runs the callbacks that are still due while what they use is alive.
  ~Endpoint() { context_.join(); }

  void serve() {
    const auto listener = context_.listen({link_ == Link::shm_cma ? "shm://" : "uv://127.0.0.1"});
    listener->accept([this](const tp::Error& error, std::shared_ptr<tp::Pipe> pipe) {
      step(error, [&] {
        pipe_ = std::move(pipe);
        answer_next();
      });
    });
    announce(listener->url(link_ == Link::shm_cma ? "shm" : "uv"));
    try {
      ended_.get_future().get();
    } catch (const PipeError&) {
      // The client has gone. If that was a failure, it reports it.
    }
  }

  void call(const std::string& url, EchoRun& run) {
    pipe_ = context_.connect(url);
    call_next(run);
    ended_.get_future().get();
  }

 private:
  struct PipeError : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  void answer_next() {
    receive([this] {
      answer_echo(incoming_, outgoing_);
      send();
      answer_next();
    });
  }

  void call_next(EchoRun& run) {
    if (!run.start(outgoing_)) return ended_.set_value();
    send();
    receive([this, &run] {
      run.stop(incoming_);
      call_next(run);
    });
  }

  // The buffer is next written after the other end has answered, so nothing waits for the callback. An error
  // also fails the pending read.
  void send() {
    tp::Message message;
    if (carrier_ == Carrier::tensor) {
      message.tensors.push_back({.buffer = tp::CpuBuffer{outgoing_.data()},
                                 .length = outgoing_.size(),
                                 .targetDevice = tp::Device(tp::kCpuDeviceType, 0)});
    } else {
      message.payloads.push_back({.data = outgoing_.data(), .length = outgoing_.size()});
    }
    pipe_->write(std::move(message), [](const tp::Error&) {});
  }

  template <class Then>
  void receive(Then then) {
    pipe_->readDescriptor([this, then](const tp::Error& error, const tp::Descriptor&) {
      step(error, [&] {
        tp::Allocation allocation;
        if (carrier_ == Carrier::tensor) {
          allocation.tensors.push_back({tp::CpuBuffer{incoming_.data()}});
        } else {
          allocation.payloads.push_back({incoming_.data()});
        }
        pipe_->read(std::move(allocation), [this, then](const tp::Error& failure) { step(failure, then); });
      });
    });
  }

  // There is one chain of steps, so it ends once.
  template <class Work>
  void step(const tp::Error& error, const Work& work) {
    try {
      if (error) throw PipeError(error.what());
      work();
    } catch (...) {
      ended_.set_exception(std::current_exception());
    }
  }

  Link link_;
  Carrier carrier_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
  std::promise<void> ended_;
  tp::Context context_;
  std::shared_ptr<tp::Pipe> pipe_;
};

Scenario echo(const char* name, Link link, Carrier carrier) {
  const auto measure = [=](const Trial& trial) {
    EchoRun run(trial.duration);
    Endpoint(link, carrier, trial.bytes).call(trial.address, run);
    return counters_of(run.latency());
  };
  return {name, [=](std::size_t bytes) { Endpoint(link, carrier, bytes).serve(); }, measure};
}

}  // namespace
}  // namespace tensorcall::bench

int main(int argc, char** argv) {
  using namespace tensorcall::bench;
  return run_program(argc, argv,
                     {echo("echo/shm/tensorpipe_tensor", Link::shm_cma, Carrier::tensor),
                      echo("echo/shm/tensorpipe_payload", Link::shm_cma, Carrier::payload),
                      echo("echo/tcp/tensorpipe_tensor", Link::uv_basic, Carrier::tensor),
                      echo("echo/tcp/tensorpipe_payload", Link::uv_basic, Carrier::payload),
                      echo("echo/tensorpipe/bare_basic", Link::uv_basic, Carrier::tensor),
                      echo("echo/tensorpipe/bare_mpt", Link::uv_mpt, Carrier::tensor)});
}
