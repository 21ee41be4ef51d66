// Takes the place of driver/ in a build without cuda.h.

#include "transport/cuda/gpu.h"

namespace tensorcall::transport::cuda {

std::span<Gpu* const> gpus() {
  throw DeviceError("tensorcall was built without CUDA: build it again where cuda.h can be found");
}

std::shared_ptr<Block> import_block(core::Descriptor /*file*/, std::size_t /*size*/) { return nullptr; }

}  // namespace tensorcall::transport::cuda
