// gRPC's unary call at its fastest for one client: a completion-queue server that polls and handles on one
// thread, reused messages, the minimal filter stack, and HTTP/2 frames as large as they go.
#include <echo.grpc.pb.h>

#include <array>
#include <limits>
#include <stdexcept>
#include <utility>

#include <grpcpp/grpcpp.h>

#include "bench/harness/harness.h"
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

void serve(std::size_t bytes) {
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

  const auto await = [&queue] {
    void* tag = nullptr;
    bool ok = false;
    return queue->Next(&tag, &ok) && ok;
  };
  Blob request;
  Blob reply = blob_of(bytes);
  for (;;) {
    grpc::ServerContext context;
    grpc::ServerAsyncResponseWriter<Blob> writer(&context);
    service.RequestCall(&context, &request, &writer, queue.get(), queue.get(), &context);
    if (!await()) return;
    answer_echo(bytes_of(request.data()), bytes_of(*reply.mutable_data()));
    writer.Finish(reply, grpc::Status::OK, &context);
    await();
  }
}

Counters measure(const Trial& trial) {
  grpc::ChannelArguments arguments;
  for (const auto& [name, value] : kSettings) arguments.SetInt(name, value);
  const auto stub =
      Echo::NewStub(grpc::CreateCustomChannel(trial.address, grpc::InsecureChannelCredentials(), arguments));
  Blob request = blob_of(trial.bytes);
  Blob reply;
  EchoRun run(trial.duration);
  while (run.start(bytes_of(*request.mutable_data()))) {
    grpc::ClientContext context;
    const grpc::Status status = stub->Call(&context, request, &reply);
    if (!status.ok()) throw std::runtime_error(status.error_message());
    run.stop(bytes_of(reply.data()));
  }
  return counters_of(run.latency());
}

}  // namespace
}  // namespace tensorcall::bench

int main(int argc, char** argv) {
  using namespace tensorcall::bench;
  keep_freed_memory();
  return run_program(argc, argv, {{"echo/tcp/grpc", serve, measure}});
}
