#include "transport/cuda/cuda_transport.h"

#include <algorithm>

#include <tensorcall/cuda_stream.h>
#include <tensorcall/detail/value_access.h>

#include "transport/cuda/device_path.h"
#include "transport/cuda/memory/gather.h"
#include "transport/cuda/memory/memory.h"
#include "transport/cuda/protocol/staged.h"

namespace tensorcall::transport {

CudaTransport::CudaTransport(const Options& options)
    : own_name_(options.name),
      device_maps_(options.device_maps),
      common_{.allows_ipc = std::count(options.transports.begin(), options.transports.end(), kName) != 0,
              .checksums = options.checksums,
              .receive_on = options.receive_cuda_on,
              .local_rank = options.launcher_hints.local_rank,
              .local_world_size = options.launcher_hints.local_world_size,
              .pool = std::make_shared<cuda::Pool>(),
              .find_stream = CudaStreamScope::current} {
  if (std::ranges::count(options.transports, "ucx") != 0) cuda::wants_rdma_blocks() = true;
}

void CudaTransport::hand_over_to(int index, void* stream) { cuda::Memory::hand_over_to(index, stream); }

void CudaTransport::copy_all(int index, std::span<const core::DeviceCopy> copies, void* stream) {
  cuda::gpu_at(index).copy_all(copies, stream);
}

Buffer CudaTransport::allocate(std::size_t size, int index) {
  cuda::Gpu& gpu = cuda::gpu_at(index);
  cuda::Stream stream = cuda::CurrentStreams(common_.find_stream).on(gpu);
  const cuda::Pool::Wanted wanted{&gpu, size};
  const auto range = common_.pool->allocate(cuda::Purpose::lending, {&wanted, 1}).front();
  return cuda::Memory::buffer(range->data(), size,
                              {.lease = range, .gpu = gpu, .stream = stream, .lendable = range.get()});
}

Buffer CudaTransport::stack(std::span<const Value> tensors) {
  const detail::TensorBody& first = detail::ValueAccess::tensor(tensors[0]);
  const int index = first.buffer.device().index;
  Buffer all = allocate(first.nbytes * tensors.size(), index);
  cuda::Gpu& gpu = cuda::gpu_at(index);
  cuda::Stream stream = cuda::CurrentStreams(common_.find_stream).on(gpu);
  std::vector<core::DeviceCopy> copies;
  for (std::size_t i = 0; first.nbytes != 0 && i != tensors.size(); ++i) {
    const detail::TensorBody& row = detail::ValueAccess::tensor(tensors[i]);
    std::byte* const slot = all.data() + i * first.nbytes;
    row.layout == detail::Layout::contiguous ? copies.push_back({slot, row.data, first.nbytes})
                                             : cuda::gather(row, slot, gpu, stream);
  }
  gpu.copy_all(copies, stream);
  return all;
}

void CudaTransport::stage(Frame& frame, core::Staging staging) const {
  cuda::stage(frame, staging, common_.pool, common_.find_stream);
}

BulkRoute CudaTransport::route_to(const std::string& peer, std::shared_ptr<cuda::PathCounters> counters,
                                  RunElsewhere run_elsewhere) const {
  auto config = std::make_shared<cuda::PeerConfig>(common_);
  if (peer == own_name_) {
    config->allows_ipc = true;
    config->local_rank = -1;
  }
  if (device_maps_.contains(peer)) config->device_map = device_maps_.at(peer);
  config->counters = std::move(counters);
  config->run_elsewhere = std::move(run_elsewhere);
  return cuda::device_route(std::move(config));
}

}  // namespace tensorcall::transport
