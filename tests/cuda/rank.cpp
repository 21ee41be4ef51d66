#include "tests/cuda/rank.h"

namespace tensorcall::test {
namespace {

Options options_of(const Seat& seat) {
  const Settings& settings = seat.settings;
  Options options;
  options.rank = seat.rank;
  options.world_size = seat.world_size;
  options.rendezvous_port = seat.port;
  options.token = "the CUDA tests' secret";
  options.join_timeout = options.call_timeout = kWaitLimit;
  options.log_level = LogLevel::error;
  if (!settings.shm) std::erase(options.transports, "shm");
  if (!settings.cuda_ipc) std::erase(options.transports, "cuda_ipc");
  options.checksums = settings.checksums;
  options.receive_cuda_on = settings.receive_cuda_on;
  options.limits = settings.limits;
  options.credit_bytes = settings.credit_bytes;
  for (int peer = 0; peer < seat.world_size; ++peer) {
    if (!settings.device_map || peer == seat.rank) continue;
    const auto [here, there] = *settings.device_map;
    options.device_maps["worker" + std::to_string(peer)] = {{here, there}};
  }
  return options;
}

}  // namespace

Tensor allocated(Agent& agent, const Tensor& host, int index) {
  Tensor tensor = agent.allocate(host.shape(), host.dtype(), Device::cuda(index));
  write(host, tensor);
  return tensor;
}

Rank::Rank(const Seat& seat) : agent_(options_of(seat)) {
  serve_tensors();
  serve_streams();
  serve_facts();
}

void Rank::serve_tensors() {
  agent_.serve("echo", [](Value value) { return value; });
  agent_.serve("drop", [](const Value&) {});
  agent_.serve("download", download);
  agent_.serve("give back", [](Tensor tensor) { return give(std::move(tensor)); });
  agent_.serve("overwrite", [](const Tensor& tensor, float value) {
    queue_fill(tensor, value);
    return download(tensor);
  });
  agent_.serve("make", [this](Int size, int seed, Handover handover) {
    if (handover == Handover::copy) return memory_.upload(pattern(size, seed));
    Tensor tensor = allocated(agent_, pattern(size, seed));
    return handover == Handover::give ? give(std::move(tensor)) : share(tensor);
  });
  agent_.serve("repeat", [this](Int times) {
    const Tensor row = memory_.upload(pattern(1 << 20));
    return Tensor(row.buffer(), row.dtype(), {times, row.numel()}, {0, 1});
  });
  agent_.serve("forward", [this](const Tensor& tensor, int rank, const std::string& function) {
    return agent_.call(rank, function, tensor);
  });
  // Keeps its arguments. Given none, it returns CPU copies of all that it kept.
  agent_.serve("keep",
               [this](const std::vector<Tensor>& tensors) {
                 kept_.insert(kept_.end(), tensors.begin(), tensors.end());
                 std::vector<Tensor> copies;
                 if (tensors.empty()) std::ranges::transform(kept_, std::back_inserter(copies), download);
                 return copies;
               },
               {.serial = true});
}

void Rank::serve_streams() {
  // The answer is filled with `value` just before it is sent, and is overwritten just after.
  agent_.serve("answer on",
               [this](Responder<Tensor> responder, Stream stream, Int size, float value, bool stalled) {
                 const OnStream scope(stream);
                 const Tensor answer = memory_.upload(filled(size, -1));
                 if (stalled) {
                   const std::lock_guard lock(mutex_);
                   stall_.emplace();
                 }
                 queue_fill(answer, value);
                 responder.reply(answer);
                 queue_fill(answer, -2);
               });
  // Returns whether there was one.
  agent_.serve("end stall", [this] {
    const std::lock_guard lock(mutex_);
    const bool stalled = stall_.has_value();
    stall_.reset();
    return stalled;
  });
}

void Rank::serve_facts() {
  // -1 is the CPU.
  agent_.serve("index", [](const Tensor& tensor) {
    return tensor.device().is_cpu() ? -1 : int{tensor.device().index};
  });
  agent_.serve("count", stand_in_count);
  agent_.serve("is driver loaded", is_driver_loaded);
  agent_.serve("use gpu", [](int index) { const OnGpu gpu(index); });
  agent_.serve("has context", [](int index) {
    CUdevice device = 0;
    unsigned flags = 0;
    int active = 0;
    DRIVER(cuDeviceGet, &device, index);
    DRIVER(cuDevicePrimaryCtxGetState, device, &flags, &active);
    return active != 0;
  });
  agent_.serve("received",
               [this](int rank, CudaPath path) { return agent_.stats(rank).received.cuda_tensors(path); });
}

}  // namespace tensorcall::test
