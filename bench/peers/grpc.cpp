// gRPC's unary call at its fastest: a completion-queue server that polls and handles on one
// thread, reused messages, the minimal filter stack, and HTTP/2 frames as large as they go.
#include <echo.grpc.pb.h>

#include <array>
#include <limits>
#include <optional>
#include <stdexcept>
#include <utility>

#include <grpcpp/grpcpp.h>

#include "bench/harness/load.h"
#include "bench/harness/silence.h"
#include "bench/peers/strings.h"

namespace tensorcall::bench {
namespace {

using grpc_echo::Blob;
using grpc_echo::Echo;

constexpr std::array<std::pair<const char*, int>, 6> kSettings = {{
    {GRPC_ARG_MINIMAL_STACK, 1},
    {GRPC_ARG_ENABLE_RETRIES, 0},
    {GRPC_ARG_ENABLE_HTTP_PROXY, 0},
    {GRPC_ARG_ENABLE_CHANNELZ, 0},
    {GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, std::numeric_limits<int>::max()},
    {GRPC_ARG_HTTP2_MAX_FRAME_SIZE, (1 << 24) - 1},
}};

Blob blob_of(std::size_t bytes) {
  Blob blob;
  blob.mutable_data()->resize(bytes);
  return blob;
}

// Room for one call at a time.
struct Slot {
  std::optional<grpc::ServerContext> context;
  std::optional<grpc::ServerAsyncResponseWriter<Blob>> writer;
  Blob request;
  Blob reply;
  bool is_answered = false;
};

void serve(std::size_t bytes, int clients) {
  Echo::AsyncService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  for (const auto& [name, value] : kSettings) builder.AddChannelArgument(name, value);
  builder.RegisterService(&service);
  const auto queue = builder.AddCompletionQueue();
  const auto server = builder.BuildAndStart();
  if (!server) throw std::runtime_error("gRPC could not listen");
  announce("ipv4:127.0.0.1:" + std::to_string(port));

  const auto expect_call = [&](Slot& slot) {
    slot.writer.reset();
    slot.writer.emplace(&slot.context.emplace());
    service.RequestCall(&*slot.context, &slot.request, &*slot.writer, queue.get(), queue.get(), &slot);
  };
  std::vector<Slot> slots(clients);
  for (Slot& slot : slots) {
    slot.reply = blob_of(bytes);
    expect_call(slot);
  }
  void* tag = nullptr;
  for (bool ok = false; queue->Next(&tag, &ok);) {
    Slot& slot = *static_cast<Slot*>(tag);
    if (std::exchange(slot.is_answered, false) || !ok) {
      expect_call(slot);
      continue;
    }
    answer_echo(bytes_of(slot.request.data()), bytes_of(*slot.reply.mutable_data()));
    slot.writer->Finish(slot.reply, grpc::Status::OK, &slot);
    slot.is_answered = true;
  }
}

std::unique_ptr<Echo::Stub> connect(const std::string& address) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kSettings) arguments.SetInt(name, value);
  return Echo::NewStub(grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
}

void call(Echo::Stub& stub, const Blob& request, Blob& reply) {
  grpc::ClientContext context;
  const grpc::Status status = stub.Call(&context, request, &reply);
  if (!status.ok()) throw std::runtime_error(status.error_message());
}

void drive(const std::string& address, int /*client*/, Meter& meter) {
  const auto stub = connect(address);
  for (Blob request = blob_of(sizeof(Stamp)), reply;; meter.check(bytes_of(reply.data()))) {
    meter.ask(bytes_of(*request.mutable_data()));
    call(*stub, request, reply);
  }
}

Counters measure(const Trial& trial) {
  const auto stub = connect(trial.address);
  Blob request = blob_of(trial.bytes);
  Blob reply;
  EchoRun run(trial.duration, trial.pause);
  while (run.start(bytes_of(*request.mutable_data()))) {
    call(*stub, request, reply);
    run.stop(bytes_of(reply.data()));
  }
  return counters_of(run.latency());
}

}  // namespace
}  // namespace tensorcall::bench

int main(int argc, char** argv) {
  using namespace tensorcall::bench;
  keep_freed_memory();
  const Scenario echo = {"echo/tcp/grpc", [](std::size_t bytes) { serve(bytes, 1); }, measure};
  const auto serve_crowd = [](std::size_t bytes) { serve(bytes, kCrowd.clients); };
  return run_program(argc, argv,
                     {echo, after(kSilence, echo), under(kCrowd, "tcp/grpc", serve_crowd, drive)});
}
