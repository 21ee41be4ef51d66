// The two kinds of Block that the driver can make.
#pragma once

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

// From cuMemCreate, and mapped. Unlike with cuIpcGetMemHandle, each process that maps it keeps it alive.
std::shared_ptr<Block> create_exportable_block(Gpu& gpu, std::size_t size, bool for_rdma);
// From cuMemAlloc, for GPUs that have no other. Null if the GPU is out of memory.
std::shared_ptr<Block> create_plain_block(Gpu& gpu, std::size_t size);

}  // namespace tensorcall::transport::cuda
