// An agent's CUDA tensors. This is no Transport of its own: it works beside each of them. Nothing here
// touches the driver before it meets a CUDA tensor. Thread-safe.
#pragma once

#include <functional>
#include <memory>

#include <tensorcall/options.h>
#include <tensorcall/transport.h>
#include <tensorcall/value.h>

#include "core/device/device_parts.h"
#include "transport/bulk/bulk_routes.h"
#include "transport/cuda/protocol/peer_config.h"

namespace tensorcall::transport {

class CudaTransport {
 public:
  static constexpr const char* kName = "cuda_ipc";

  using RunElsewhere = decltype(cuda::PeerConfig::run_elsewhere);

  explicit CudaTransport(const Options& options);

  // Replaces CudaStreamScope. Before anything else is called.
  void find_streams_with(cuda::FindStream find) { common_.find_stream = std::move(find); }
  // Says that the receiver copies what is core::InTransit into memory of its own. Likewise.
  void expect_copies_out() noexcept { common_.copies_out = true; }

  // For when a stream takes over tensors that arrived on another, and it is not known which. All that the
  // process has on that GPU now will wait for this stream too before their memory is reused.
  static void hand_over_to(int index, void* stream);
  // As cuda::Gpu's. Throws DeviceError.
  static void copy_all(int index, std::span<const core::DeviceCopy> copies, void* stream);

  // Memory that can be given or shared without a copy. Throws DeviceError.
  Buffer allocate(std::size_t size, int index);
  // The elements of tensors of one shape on one GPU, one after another, on the current stream. Throws
  // DeviceError.
  Buffer stack(std::span<const Value> tensors);
  // Readies a frame's device buffers for the path of `route_to`, on the thread whose streams they are on.
  // It waits for no stream and no other thread. Throws DeviceError.
  void stage(Frame& frame, core::Staging staging) const;

  // For staged frames on a connection to the member of that name.
  BulkRoute route_to(const std::string& peer, std::shared_ptr<cuda::PathCounters> counters,
                     RunElsewhere run_elsewhere) const;

  std::size_t pool_bytes() const { return common_.pool->bytes(); }
  void trim() { common_.pool->trim(); }
  // Frees what no tensor uses, now and from here on.
  void close() { common_.pool->close(); }

 private:
  const std::string own_name_;
  const decltype(Options::device_maps) device_maps_;
  cuda::PeerConfig common_;
};

}  // namespace tensorcall::transport
