// Apache Thrift at its fastest: the binary protocol without virtual calls, and a server that reads, handles
// and writes on one thread for each client. Its sockets have TCP_NODELAY by default.
#include <Echo.h>

#include <limits>
#include <memory>

#include <thrift/protocol/TBinaryProtocol.h>
#include <thrift/server/TThreadedServer.h>
#include <thrift/transport/TBufferTransports.h>
#include <thrift/transport/TServerSocket.h>
#include <thrift/transport/TSocket.h>

#include "bench/harness/load.h"
#include "bench/harness/silence.h"
#include "bench/peers/strings.h"

namespace tensorcall::bench {
namespace {

namespace thrift = apache::thrift;
using thrift::transport::TBufferedTransport;
using thrift::transport::TServerSocket;
using thrift::transport::TTransport;
using Protocol = thrift::protocol::TBinaryProtocolT<TBufferedTransport>;

// Buffered and not framed. Framing costs another read and another copy, and in Thrift 0.17 it counts a
// connection's whole traffic against the limit for one message.
std::shared_ptr<TBufferedTransport> buffered(std::shared_ptr<TTransport> socket) {
  constexpr std::uint32_t kBufferBytes = 256 << 10;
  constexpr int kLimit = std::numeric_limits<int>::max();
  return std::make_shared<TBufferedTransport>(std::move(socket), kBufferBytes,
                                              std::make_shared<thrift::TConfiguration>(kLimit, kLimit));
}

struct BufferedFactory : thrift::transport::TTransportFactory {
  std::shared_ptr<TTransport> getTransport(std::shared_ptr<TTransport> socket) override {
    return buffered(std::move(socket));
  }
};

class Handler : public thrift_echo::EchoIf {
 public:
  Handler(std::size_t bytes, const Work& work, WorkAccount& account)
      : own_(bytes, '\0'), work_(work), account_(account) {}

  // The generated server owns the result, so it has to be a copy.
  void echo(std::string& result, const std::string& data) override {
    account_.perform(work_);
    answer_echo(bytes_of(data), bytes_of(own_));
    result = own_;
  }

 private:
  std::string own_;
  Work work_;
  WorkAccount& account_;
};

class Processors : public thrift::TProcessorFactory {
 public:
  explicit Processors(const Handler& prototype) : prototype_(prototype) {}

  std::shared_ptr<thrift::TProcessor> getProcessor(const thrift::TConnectionInfo& /*client*/) override {
    return std::make_shared<thrift_echo::EchoProcessorT<Protocol>>(std::make_shared<Handler>(prototype_));
  }

 private:
  const Handler& prototype_;
};

class Announcer : public thrift::server::TServerEventHandler {
 public:
  Announcer(std::shared_ptr<TServerSocket> socket, const PublishedAccount& account)
      : socket_(std::move(socket)), account_(account) {}

  void preServe() override { account_.announce_with(std::to_string(socket_->getPort())); }

 private:
  std::shared_ptr<TServerSocket> socket_;
  const PublishedAccount& account_;
};

void serve_thrift(std::size_t bytes, const Work& work) {
  const PublishedAccount account;
  const Handler prototype(bytes, work, account.get());
  const auto socket = std::make_shared<TServerSocket>("127.0.0.1", 0);
  // Saves a poll before every read.
  socket->setInterruptableChildren(false);
  thrift::server::TThreadedServer server(
      std::make_shared<Processors>(prototype), socket, std::make_shared<BufferedFactory>(),
      std::make_shared<thrift::protocol::TBinaryProtocolFactoryT<TBufferedTransport>>());
  server.setServerEventHandler(std::make_shared<Announcer>(socket, account));
  server.serve();
}

std::shared_ptr<Protocol> open_protocol(const std::string& port) {
  const auto transport = buffered(std::make_shared<thrift::transport::TSocket>("127.0.0.1", std::stoi(port)));
  transport->open();
  return std::make_shared<Protocol>(transport);
}

void drive_thrift(const std::string& address, int /*client*/, Meter& meter) {
  thrift_echo::EchoClientT<Protocol> client(open_protocol(address));
  for (std::string request(sizeof(Stamp), '\0'), reply;; meter.check(bytes_of(reply))) {
    meter.ask(bytes_of(request));
    client.echo(reply, request);
  }
}

Counters measure_thrift(const Trial& trial) {
  thrift_echo::EchoClientT<Protocol> client(open_protocol(trial.address));
  std::string request(trial.bytes, '\0');
  std::string reply;
  EchoRun run(trial.duration, trial.pause);
  while (run.start(bytes_of(request))) {
    client.echo(reply, request);
    run.stop(bytes_of(reply));
  }
  return counters_of(run.latency());
}

}  // namespace
}  // namespace tensorcall::bench

int main(int argc, char** argv) {
  using namespace tensorcall::bench;
  keep_freed_memory();
  const auto server = [](const Work& work) {
    return [work](std::size_t bytes) { serve_thrift(bytes, work); };
  };
  const auto echo = [&](const Work& work) {
    return Scenario{"echo/tcp/thrift", server(work), measure_thrift};
  };
  std::vector<Scenario> scenarios = {echo({})};
  for (const Silence& silence : {kSilence, kSlowSilence})
    scenarios.push_back(after(silence, echo(silence.work)));
  for (const Load& load : {kCrowd, kSleeping, kComputing})
    scenarios.push_back(under(load, "tcp/thrift", server(load.work), drive_thrift));
  return run_program(argc, argv, scenarios);
}
