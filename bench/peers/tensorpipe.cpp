// TensorPipe at its fastest: buffers are reused, and each step starts from the previous one's callback, so
// no application thread has to be woken. The bytes go either as a tensor, through a channel, or as a payload,
// through the transport itself. Neither is the faster at every size, so both are measured.
#include <exception>
#include <future>
#include <list>
#include <memory>
#include <mutex>
#include <stdexcept>

#include <tensorpipe/tensorpipe.h>

#include "bench/harness/load.h"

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

struct PipeError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Says why the work has ended. The first to do so counts.
class Ending {
 public:
  void end(std::exception_ptr error = {}) {
    std::call_once(once_, [&] { error ? promise_.set_exception(error) : promise_.set_value(); });
  }
  void await() { promise_.get_future().get(); }

  template <class Work>
  void step(const tp::Error& error, const Work& work) {
    try {
      if (error) throw PipeError(error.what());
      work();
    } catch (...) {
      end(std::current_exception());
    }
  }

 private:
  std::once_flag once_;
  std::promise<void> promise_;
};

// One call at a time on a pipe, with the memory that it sends from and receives into. A pipe may have many
// lanes, which then take turns. It runs on TensorPipe's threads, one callback at a time.
class Lane {
 public:
  Lane(std::shared_ptr<tp::Pipe> pipe, Carrier carrier, std::size_t bytes, Ending& ending)
      : pipe_(std::move(pipe)), carrier_(carrier), outgoing_(bytes), incoming_(bytes), ending_(ending) {}

  void answer_next() {
    receive([this] {
      answer_echo(incoming_, outgoing_);
      send();
      answer_next();
    });
  }

  void call_next(EchoRun& run) {
    if (!run.start(outgoing_)) return ending_.end();
    send();
    receive([this, &run] {
      run.stop(incoming_);
      call_next(run);
    });
  }

  void call_next(Meter& meter) {
    meter.ask(outgoing_);
    send();
    receive([this, &meter] {
      meter.check(incoming_);
      call_next(meter);
    });
  }

 private:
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
      ending_.step(error, [&] {
        tp::Allocation allocation;
        if (carrier_ == Carrier::tensor) {
          allocation.tensors.push_back({tp::CpuBuffer{incoming_.data()}});
        } else {
          allocation.payloads.push_back({incoming_.data()});
        }
        pipe_->read(std::move(allocation),
                    [this, then](const tp::Error& failure) { ending_.step(failure, then); });
      });
    });
  }

  const std::shared_ptr<tp::Pipe> pipe_;
  const Carrier carrier_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
  Ending& ending_;
};

// One process's side.
class Node {
 public:
  Node(Link link, Carrier carrier, std::size_t bytes, int in_flight = 1)
      : link_(link), carrier_(carrier), bytes_(bytes), in_flight_(in_flight) {
    if (link == Link::shm_cma) {
      context_.registerTransport(0, "shm", tp::transport::shm::create());
      context_.registerChannel(0, "cma", tp::channel::cma::create());
    } else {
      context_.registerTransport(0, "uv", tp::transport::uv::create());
      context_.registerChannel(0, "channel",
                               link == Link::uv_mpt ? multiplexed() : tp::channel::basic::create());
    }
  }
  Node(const Node&) = delete;
  Node& operator=(const Node&) = delete;
  // Runs the callbacks that are still due while what they use is alive.
  ~Node() { context_.join(); }

  void serve() {
    listener_ = context_.listen({link_ == Link::shm_cma ? "shm://" : "uv://127.0.0.1"});
    accept_next();
    announce(listener_->url(link_ == Link::shm_cma ? "shm" : "uv"));
    try {
      ending_.await();
    } catch (const PipeError&) {
      // A client has gone. If that was a failure, it reports it.
    }
  }

  // `pace` is an EchoRun or a Meter. An empty message goes first, so that the lanes start on TensorPipe's
  // thread.
  void call(const std::string& url, auto& pace) {
    const auto pipe = context_.connect(url);
    pipe->write(tp::Message(), [&](const tp::Error& error) {
      ending_.step(error, [&] {
        for (int i = 0; i < in_flight_; ++i) add_lane(pipe).call_next(pace);
      });
    });
    ending_.await();
  }

 private:
  void accept_next() {
    listener_->accept([this](const tp::Error& error, const std::shared_ptr<tp::Pipe>& pipe) {
      ending_.step(error, [&] {
        pipe->readDescriptor([this, pipe](const tp::Error& failure, const tp::Descriptor&) {
          ending_.step(failure, [&] {
            pipe->read(tp::Allocation(), [](const tp::Error&) {});
            for (int i = 0; i < in_flight_; ++i) add_lane(pipe).answer_next();
          });
        });
        accept_next();
      });
    });
  }

  Lane& add_lane(const std::shared_ptr<tp::Pipe>& pipe) {
    return lanes_.emplace_back(pipe, carrier_, bytes_, ending_);
  }

  const Link link_;
  const Carrier carrier_;
  const std::size_t bytes_;
  const int in_flight_;
  Ending ending_;
  tp::Context context_;
  std::shared_ptr<tp::Listener> listener_;
  std::list<Lane> lanes_;
};

Scenario echo(const char* name, Link link, Carrier carrier) {
  const auto measure = [=](const Trial& trial) {
    EchoRun run(trial.duration, trial.pause);
    Node(link, carrier, trial.bytes).call(trial.address, run);
    return counters_of(run.latency());
  };
  return {name, [=](std::size_t bytes) { Node(link, carrier, bytes).serve(); }, measure};
}

// For 8 bytes, a payload is the faster form.
Scenario loaded(const Load& load, const char* contender, Link link) {
  const auto node = [=] { return Node(link, Carrier::payload, sizeof(Stamp), load.in_flight); };
  return under(
      load, contender, [=](std::size_t) { node().serve(); },
      [=](const std::string& address, int /*client*/, Meter& meter) { node().call(address, meter); });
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
                      echo("echo/tensorpipe/bare_mpt", Link::uv_mpt, Carrier::tensor),
                      loaded(kPipelined, "shm/tensorpipe_payload", Link::shm_cma),
                      loaded(kPipelined, "tcp/tensorpipe_payload", Link::uv_basic),
                      loaded(kCrowd, "shm/tensorpipe_payload", Link::shm_cma),
                      loaded(kCrowd, "tcp/tensorpipe_payload", Link::uv_basic)});
}
